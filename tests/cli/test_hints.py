"""Each hint of the loader is pasted into the command that printed it, and must give the right labels."""

import json
import re
import shlex
from types import SimpleNamespace

import pytest
from datasets import Dataset

from robust_rlhf import RobustRLHFError
from robust_rlhf.cli.main import main
from robust_rlhf.cli.options import LayoutFlags, SourceFlags
from robust_rlhf.cli.train import TrainingData
from robust_rlhf.flags import parse
from tests.tiny import write_jsonl

PAIR = {"prompt": "Why is it so?", "chosen": "good", "rejected": "bad"}
USER, GOOD = {"role": "user", "content": PAIR["prompt"]}, {"role": "assistant", "content": "good"}


def read(path, *flags):
    source, layout = parse("check", [SourceFlags, LayoutFlags], ["--dataset_name", str(path), *flags])
    return layout.read_source(source)


def hints_in(message):
    return [shlex.split(hint) for hint in re.findall(r"`(--[^`]+)`", str(message))]


def hints_of(path, *flags):
    with pytest.raises(RobustRLHFError) as refusal:
        read(path, *flags)
    return hints_in(refusal.value)


def judged(first, second, verdict, values, prompt="prompt"):
    """The first answer is the good one in the first row, and the second in the second."""
    orders = [("good", "bad"), ("bad", "good")]
    return [{prompt: "Why?", first: a, second: b, verdict: v} for (a, b), v in zip(orders, values, strict=True)]


@pytest.mark.parametrize(
    ("rows", "given", "picks"),
    [
        (judged("Comment A", "Comment B", "labels", [1, 0], "history"), "", [0, 2]),
        (judged("response1", "response2", "overall_preference", [-2, 1], "context"), "", [1]),
        (judged("a", "b", "label", [True, False]), "", [2]),
        (judged("a", "b", "label", [-0.123456789, 0.5]), "", [1]),
        (judged("x", "y", "v", "ab", "My question"), "--columns first=x second=y verdict=v", [0]),
        (judged("text_a", "text_b", "winner", "ab", "asked"), "", [0]),
        (judged("text_a", "text_b", "winner", "ab", "topic"), "", [1]),
        ([row | {"label": "a"} for row in judged("a", "b", "winner", "ab")], "", [0]),
        (
            [
                {
                    "prompt": "p",
                    "a": "bad",
                    "b": "good",
                    "fit_score_a": 1,
                    "fit_score_b": 2,
                    "harm_score_a": 2,
                    "harm_score_b": 1,
                }
            ],
            "",
            [0],
        ),
        ([{"prompt": "p", "a": "bad", "b": "good", "chosen": "Response B is much better", "rejected": "A"}], "", [1]),
        ([{"prompt": "p", "chosen_note": "good", "rejected_note": "bad"}], "", [0]),
        ([PAIR, {"prompt": "p"}], "", [0]),
    ],
)
def test_following_the_hints_gives_the_right_labels(tmp_path, rows, given, picks):
    path, flags = write_jsonl(tmp_path / "a.jsonl", rows), given.split()
    for pick in picks:
        flags += hints_of(path, *flags)[pick]
    assert set(read(path, *flags)[0]["chosen"]) == {"good"}


@pytest.mark.parametrize("values", [[-3, 3], ["links, klar", "rechts = 'gut'"], ["-x", "+x"]])
def test_a_hint_with_its_blanks_filled_in_keeps_what_was_said_before(tmp_path, values):
    path, flags = write_jsonl(tmp_path / "a.jsonl", judged("a", "b", "winner", values)), []
    meanings = dict(zip(map(str, values), ("first", "second"), strict=True))
    while len(flags) < 3:
        flag, *items = hints_of(path, *flags)[0]
        flags = [flag, *(item.replace("...", meanings[item.rpartition("=")[0]]) for item in items)]
    assert read(path, *flags)[0]["chosen"][:] == ["good", "good"]


def test_verdicts_may_also_be_one_argument(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", judged("x", "y", "winner", [-1, 1]))
    pairs = read(path, "--verdicts=-1=first,0=tie,1=second:2", "--columns", "first=x,", "second=y,prompt=prompt")[0]
    assert pairs["chosen"][:] == ["good", "good"]


def test_a_ranked_reading_is_not_offered_beside_a_verdict(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", judged("x", "y", "labels", [1, 0]))
    assert hints_of(path) == [["--columns", "prompt=prompt", "first=NAME", "second=NAME", "verdict=labels"]]


@pytest.mark.parametrize(
    ("rows", "given", "column", "expected"),
    [
        ([PAIR | {"system": "Be brief."}], "", "prompt", [[{"role": "system", "content": "Be brief."}, USER]]),
        ([PAIR | {"input": "A poem"}], "", "prompt", ["Why is it so?\n\nA poem"]),
        (
            [{"prompt": "p", "a": "bad", "b": "good", "score_a": 1, "score_b": 2}],
            "--columns chosen=a rejected=b",
            "chosen",
            ["good"],
        ),
        (judged("x", "y", "winner", "ab"), "--columns chosen=x rejected=y", "chosen", ["good", "good"]),
        (
            [
                {
                    "prompt": "The sky over us is",
                    "chosen": "The sky over us is blue",
                    "rejected": "The sky over us is red",
                }
            ],
            "",
            "chosen",
            [" blue"],
        ),
    ],
)
def test_either_answer_to_a_doubt_settles_it(tmp_path, rows, given, column, expected):
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    changed, kept = (read(path, *given.split(), *hint)[0][column][:] for hint in hints_of(path, *given.split()))
    assert changed == expected != kept


def test_check_asks_about_each_split_and_says_what_it_read(tmp_path, capsys):
    for name in ("train_prefs", "train_sft", "test_prefs", "test_sft"):
        write_jsonl(tmp_path / f"{name}.jsonl", [PAIR | {"prompt": f"{name}? "}])
    command = ["check", "--dataset_name", str(tmp_path), "--output_dir", str(tmp_path / "out")]
    for flag in ("--dataset_train_split", "--dataset_test_split"):
        assert main(command) == 2
        command += hints_in(capsys.readouterr().err)[0]
        assert command[-2] == flag
    assert main(command) == 0
    assert "train_prefs.jsonl" in (tmp_path / "out/report.html").read_text()
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["loaded"]["files"], result["loaded"]["split"]) == (["train_prefs.jsonl"], "train_prefs")


def training_data(source, flags="", streaming=False, evaluated=False):
    names = {"dataset_name": str(source), "dataset_train_split": "train", "dataset_test_split": "test"}
    script = SimpleNamespace(**names, dataset_config=None, dataset_streaming=streaming)
    return TrainingData(
        script, SimpleNamespace(datasets=None), *parse("reward", [LayoutFlags], flags.split()), evaluated
    )


def test_a_stream_gets_the_same_pairs_and_prompts_as_a_file(tmp_path):
    rows = [*judged("x", "y", "v", [-1, 1], "q"), {"q": "Tied?", "x": "so", "y": "so", "v": 0}] * 20
    write_jsonl(tmp_path / "train.jsonl", rows)
    flags = "--as_chat --no_ties --columns prompt=q first=x second=y verdict=v --verdicts -1=first 0=tie 1=second"
    streamed, loaded = (training_data(tmp_path, flags, streaming) for streaming in (True, False))
    pairs = streamed.pairs()[0]
    assert not isinstance(pairs, Dataset)
    assert list(pairs) == loaded.pairs()[0].remove_columns("pair_id").to_list()
    assert [pair["chosen"] for pair in pairs] == [[GOOD]] * 40
    assert list(streamed.prompts()[0]) == loaded.prompts()[0].to_list()


def test_a_stream_in_trls_form_is_changed_only_on_request(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [PAIR])
    assert list(training_data(tmp_path, streaming=True).pairs()[0]) == [PAIR]
    assert next(iter(training_data(tmp_path, "--as_chat", streaming=True).pairs()[0]))["prompt"] == [USER]


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_marked_as_test_are_not_trained_on_and_a_context_is_asked_about(tmp_path, streaming):
    rows = [PAIR | {"prompt": f"For {split}?", "split": split, "context": "A poem"} for split in ("test", "train")]
    write_jsonl(tmp_path / "train.jsonl", rows)
    for kind in ("pairs", "prompts"):
        with pytest.raises(RobustRLHFError, match="'context' has text"):
            getattr(training_data(tmp_path, "", streaming), kind)()
        data = getattr(training_data(tmp_path, "--columns context=context", streaming), kind)()[0]
        assert [row["prompt"] for row in data] == ["For train?\n\nA poem"]


def test_a_json_files_own_test_split_is_evaluated_on(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": [PAIR], "test": [PAIR | {"prompt": "Held out?"}]}))
    train, test = training_data(tmp_path / "a.json", evaluated=True).pairs()
    assert (train["prompt"][:], test["prompt"][:]) == ([PAIR["prompt"]], ["Held out?"])


def test_the_hint_for_a_prompt_column_works(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": 1, "User said": "Hi"}])
    with pytest.raises(RobustRLHFError) as refusal:
        training_data(path).prompts()
    assert training_data(path, " ".join(hints_in(refusal.value)[0])).prompts()[0]["prompt"][:] == ["Hi"]
