"""`--help` is short and true, and a mistyped name gets a suggestion."""

import re
from pathlib import Path

import pytest

from robust_rlhf.cli.main import COMMANDS, main
from tests.public_api import SUBCOMMANDS
from tests.trainers.test_ppo import HAS_PPO


def shown_by(command, flag, capsys):
    with pytest.raises(SystemExit) as ended:
        main([*command.split(), flag])
    assert ended.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", [*sorted(COMMANDS.keys() - {"augment", None if HAS_PPO else "ppo"}), *SUBCOMMANDS])
def test_the_help_fits_two_screens_and_names_only_what_exists(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    short, full = (shown_by(command, flag, capsys) for flag in ("--help", "--help_all"))
    assert len(short.splitlines()) <= 60
    example = next(line for line in short.splitlines() if line.startswith(f"  robust-rlhf {command} --"))
    assert set(re.findall(r"--\w+", example)) <= set(re.findall(r"--\w+", full))
    assert (Path(__file__).parents[2] / re.search(r"docs/\w+\.md", short)[0]).exists()
    assert "%%" not in short


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("check --datset_name pairs.jsonl", "--datset_name (did you mean --dataset_name?)"),
        ("check --Output_Dir=out", "--Output_Dir (did you mean --output_dir?)"),
        ("audit --model out/rm", "--model (did you mean --model_"),
        ("reward --learning_rat 1e-5", "(did you mean --learning_rate?)"),
        ("check --zebra 1", "There is no flag --zebra. See --help."),
        ("check pairs.jsonl", "No flag takes 'pairs.jsonl'"),
    ],
)
def test_a_mistyped_flag_gets_a_suggestion(line, said, capsys):
    assert main(line.split()) == 2
    assert said in capsys.readouterr().err


def test_so_do_a_mistyped_command_and_key_of_a_config_file(tmp_path, capsys):
    (tmp_path / "check.yaml").write_text("max_lenght: 10")
    assert main(["check", "--config", str(tmp_path / "check.yaml")]) == 2
    with pytest.raises(SystemExit, match="2"):
        main(["adit"])
    said = capsys.readouterr().err
    assert "max_lenght (did you mean max_length?)" in said
    assert "adit (did you mean audit?)" in said
