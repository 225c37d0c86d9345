"""What needs only scores never waits for torch."""

import subprocess
import sys
from dataclasses import asdict

import pytest
import transformers

from benchmarks import startup
from robust_rlhf import CallBudget, RobustRLHFError, as_reward
from robust_rlhf.cli.main import main

SCRIPT = """import contextlib, sys
from robust_rlhf.cli.main import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        assert main(command.split()) == 0, command
watched = "accelerate matplotlib numpy openai peft scipy.stats sklearn torch transformers trl".split()
print(*(name for name in watched if name in sys.modules))"""


def test_commands_that_need_no_model_import_none_of_its_libraries(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    startup.write_inputs(tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *startup.COMMANDS], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1:] == ["numpy"], done.stderr
    assert len(list(tmp_path.glob("*/report.html"))) == 4


def test_a_function_sees_every_field_of_a_new_trainer_state():
    fields, seen = asdict(transformers.TrainerState()), {}

    def reads(completions, trainer_state, **_):
        seen.update({name: getattr(trainer_state, name) for name in fields})
        return [0.0] * len(completions)

    as_reward(reads).score(["Q?"], [" A."])
    assert seen == fields


def test_a_number_out_of_its_range_is_named_in_python_and_on_the_command_line(capsys):
    with pytest.raises(RobustRLHFError, match="max_calls should be greater than or equal to 1, not 0"):
        CallBudget(0)
    assert CallBudget(1).left == 1
    assert main(["audit", "--batch_size", "-3"]) == 2
    assert "batch_size should be greater than or equal to 1, not -3" in capsys.readouterr().err
