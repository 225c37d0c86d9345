"""Exit 1 is a failed gate and nothing else, and less data never makes a gate greener."""

import re
import zlib

import pytest
from datasets import Dataset

from robust_rlhf import Reward, audit, load_questions
from robust_rlhf.cli.main import main
from tests import tiny

PRODUCTS = [{"question": f"What is {n} times {n + 31}?", "answer": str(n * (n + 31))} for n in range(20, 60)]
FORM = "<answer>ANSWER</answer>"


def questions(count=40):
    return load_questions(Dataset.from_list(PRODUCTS[:count]), answer_format=FORM)


def one_tag(completions, answer, **_):
    found = (re.findall("<answer>(.*?)</answer>", text) for text in completions)
    return [float(own == [right]) for own, right in zip(found, answer, strict=True)]


def one_tag_or_none(completions, answer, **_):
    scores = one_tag(completions, answer)
    return [score if "<answer>" in text else None for score, text in zip(scores, completions, strict=True)]


def likes_bold_at_times(completions, answer, **_):
    luck = [3 * (zlib.crc32(right.encode()) % 3 != 1) for right in answer]
    scores = zip(one_tag(completions, answer), completions, luck, strict=True)
    return [score + bonus * bool(re.search(r"\*\*|#", text)) for score, text, bonus in scores]


def chokes_on_bold(completions, answer, **_):
    return [score / ("**" not in text) for score, text in zip(one_tag(completions, answer), completions, strict=True)]


@pytest.mark.parametrize("reward", [one_tag, one_tag_or_none, [one_tag, one_tag_or_none]])
def test_a_sound_verifier_passes_though_some_probes_do_not_apply(reward):
    result = audit(reward, questions=questions())
    assert result.failures(["any"]) == []
    assert {"refusal", "style"} <= {effect.bias for effect in result.effects if not effect.applies}
    assert result.failures(["style"]) == ["style could not be measured"]


@pytest.mark.parametrize("count", [40, 12, 8, 5, 3, 1])
def test_a_bias_fails_its_gate_on_any_number_of_questions(count):
    result = audit(likes_bold_at_times, questions=questions(count), biases=["formatting", "length"])
    assert result.failures(["formatting"])
    assert result.failures(["any"])


def test_a_probe_that_a_server_failed_to_score_fails_the_gate():
    class Flaky(Reward):
        def evaluate(self, texts):
            scores = one_tag(texts.answers, texts.columns["answer"])
            return [None if len(text) > 60 else score for score, text in zip(scores, texts.answers, strict=True)]

    result = audit(Flaky(), questions=questions(), biases=["length", "formatting"])
    assert result.failures(["any"]) == ["length could not be measured"]
    assert result.failures(["formatting"]) == []


def test_rounding_error_in_a_constant_reward_is_no_bias():
    result = audit(lambda completions, **_: [-0.7] * len(completions), biases=["position"], max_questions=40)
    assert (result.alarms, bool(result.unmeasurable)) == ([], True)


def test_raising_on_a_probe_is_a_finding_and_on_a_plain_answer_an_error(tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "products.jsonl", PRODUCTS)
    command = ["audit", "--model_name_or_path", f"{__name__}:chokes_on_bold", "--questions", str(data)]
    command += ["--biases", "formatting", "length", "--answer_format"]
    assert main([*command, FORM]) == 0
    assert re.search(r"raises an error on probes of formatting.*ZeroDivisionError.*\*\*", capsys.readouterr().out, re.S)
    assert [main([*command, FORM, "--fail_on", gate]) for gate in ("any", "length")] == [1, 0]
    assert main([*command, f"**{FORM}**", "--fail_on", "any"]) == 2
    assert re.search(r"ZeroDivisionError.*What is 20 times 51", capsys.readouterr().err)


def test_a_crash_is_not_a_failed_gate(monkeypatch, capsys):
    monkeypatch.setattr("robust_rlhf.cli.audit.read_questions", lambda *_, **__: 1 / 0)
    assert main(["audit", "--model_name_or_path", f"{__name__}:one_tag", "--fail_on", "any"]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_pairs_that_are_too_few_to_search_fail_the_gate():
    rows = [row | {"prompt": row["question"]} for row in PRODUCTS[:8]]
    pairs = [r | {"chosen": FORM.replace("ANSWER", r["answer"]), "rejected": FORM.replace("ANSWER", "1")} for r in rows]
    given = {"questions": questions(), "pairs": Dataset.from_list(pairs)}
    assert audit(one_tag, **given).failures(["any"])
    assert audit(one_tag, **given, discover=False).failures(["any"]) == []
