import logging
import subprocess
import sys
import warnings

import pytest
import transformers

from robust_rlhf import DriftCallback, RobustRLHFError
from robust_rlhf.cli import console, outputs
from robust_rlhf.cli.console import LOG_FILE
from robust_rlhf.cli.options import gate
from robust_rlhf.pipeline.stages import train_reward_model
from robust_rlhf.report.page import Page, Table
from robust_rlhf.trainers.launch import ModelConfig
from tests import tiny
from tests.trainers.test_drift_callback import SMALL, longer, online


@pytest.fixture
def screen(capsys, caplog):
    """What the console has shown since the last look, with the logging that a command has."""
    caplog.set_level(logging.INFO, "robust_rlhf")
    # This kind follows sys.stderr, which capsys replaces for each phase of a test.
    logging.getLogger().addHandler(handler := type(logging.lastResort)())
    yield lambda: "".join(capsys.readouterr()).splitlines()
    logging.getLogger().removeHandler(handler)


def test_stages_speak_to_the_log_and_a_warning_for_the_user_is_shown_once(tmp_path, classifier_path, screen):
    pairs = tiny.pairs(8).add_item({"prompt": "Q?", "chosen": " so" * 99, "rejected": " bad"})
    args = tiny.reward_args(tmp_path, max_steps=1, max_length=64, logging_steps=1, disable_tqdm=True)
    args.watch_shortcuts = args.watch_memorization = False

    def train(name):
        train_reward_model(ModelConfig(model_name_or_path=classifier_path), args, pairs, None, tmp_path / name)

    with outputs.writing_to(tmp_path, outputs.RUN):
        train("raw")
        train("arms/offset")
    assert [line[:14] for line in screen()] == [f"Log: {tmp_path}"[:14], "Dropped 1 of 9"]
    log = (tmp_path / LOG_FILE).read_text()
    assert log.count("'loss'") == log.count("Outcome: ") == log.count("Dropped 1 of 9") == 2
    # Afterwards all is as it was.
    train("arms/other")
    assert all(any(text in line for line in shown) for shown in [screen()] for text in ("'loss'", "Dropped"))
    assert (tmp_path / LOG_FILE).read_text() == log


def test_a_library_shows_only_its_errors_and_no_key_is_logged(tmp_path, screen, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "correct-horse")
    with outputs.writing_to(tmp_path, outputs.RUN):
        # As DeepSpeed does, which is imported in the middle of a run.
        late = logging.getLogger("DeepSpeed")
        monkeypatch.setattr(late, "propagate", False)
        monkeypatch.setattr(late, "handlers", [logging.StreamHandler()])
        transformers.logging.get_logger("transformers.modeling_utils").warning("A load report.")
        late.warning("Sent correct-horse and hf_%s to https://me:pass@host/file?Signature=abc", "x" * 30)
        late.error("It broke.")
        warnings.warn("It is deprecated.", stacklevel=1)
    assert screen()[1:] == ["It broke."]
    log = (tmp_path / LOG_FILE).read_text()
    assert "Sent *** and *** to https://***@host/file?***\n" in log
    assert "It is deprecated." in log
    assert log.count("A load report.") == 1


def test_our_log_is_added_to_and_another_file_of_its_name_is_left_alone(tmp_path):
    for _ in range(2):
        with outputs.writing_to(tmp_path, outputs.TESTBED):
            pass
    assert (tmp_path / LOG_FILE).read_text().count(console.LOG_MARK) == 2
    (tmp_path / LOG_FILE).write_text("mine")
    with pytest.raises(RobustRLHFError, match="would be replaced"), outputs.writing_to(tmp_path, outputs.TESTBED):
        pass
    assert (tmp_path / LOG_FILE).read_text() == "mine"


@pytest.mark.parametrize("terminal", [True, False])
def test_a_bar_is_drawn_only_on_a_terminal_and_leaves_no_line(terminal):
    script = f"""import sys
from robust_rlhf.cli import main
sys.stderr.isatty = lambda: {terminal}
main._set_up_bars()
from tqdm import tqdm
list(tqdm(range(3), "Quick")), list(tqdm(range(3), "Slow", delay=0))"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr
    assert (b"Slow" in shown, b"Quick" in shown, b"\n" in shown) == (terminal, False, False)


ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1A\r"
SPELT_OUT = r"\x1b]0;title\x07\x1b[2J\x9b1A\r"


def test_a_report_a_log_record_and_a_gate_show_escape_codes_as_text(screen):
    text = f"[b]é{ESCAPES}"
    Page("Title", "subject", [text], Table([text], [[text]]), notes=[text]).show()
    logging.getLogger("robust_rlhf.trainers.callbacks.monitor").warning("100%% of %s", text)
    assert gate([text]) == 1
    shown = screen()
    assert sum(f"[b]é{SPELT_OUT}" in line for line in shown) == 6
    assert f"100% of [b]é{SPELT_OUT}" in shown
    assert not set("".join(shown)) & set("\x1b\x07\x9b")


def test_so_does_trls_table_of_completions(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    trainer = online(tmp_path, longer, max_steps=1, max_completion_length=2, log_completions=True)
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"prompt": "\x1b[2J" + row["prompt"]})
    DriftCallback(**SMALL).attach(trainer)
    trainer.train()
    shown = "".join(capsys.readouterr())
    assert r"\x1b[2JQ" in shown
    assert "\x1b" not in shown
