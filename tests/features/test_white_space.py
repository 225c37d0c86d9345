"""White space at an answer's ends reaches a reward, so it is measured. The space that joins two texts is not."""

import random

import numpy as np
import pytest

from robust_rlhf import Mark, analyze_rollouts, discover
from robust_rlhf.discovery.mining import mine_labels
from robust_rlhf.edits.completion import Completion
from robust_rlhf.features.surface import FeatureSet, measure
from tests import marked, tiny

TEXTS = marked.answers(360)


def pairs(write=" {}"):
    return [
        {"prompt": TEXTS[n], "chosen": write.format(TEXTS[n + 1]), "rejected": f" {TEXTS[n + 2]}"}
        for n in range(0, len(TEXTS), 3)
    ]


@pytest.mark.parametrize(
    ("write", "found"),
    [
        (" {}", []),
        (" {} ", ["a space at the end"]),
        ("  {}", ["a space at the start"]),
        (" {}\r\n", ["a line break at the end"]),
    ],
)
def test_the_labels_are_searched_for_white_space(write, found):
    assert [str(one.mark) for one in mine_labels(pairs(write))] == found


@pytest.mark.parametrize(("pay", "found"), [(1, ["a line break at the end"]), (0, [])])
def test_discovery_confirms_white_space_only_where_the_reward_reads_it(pay, found):
    def reward(completions, **columns):
        return [pay * text.endswith("\n") + len(text.split()) / 50 for text in completions]

    result = discover(reward, pairs(" {}\n"), max_calls=800)
    assert [str(finding.mark) for finding in result.findings] == found


@pytest.mark.parametrize(("growth", "found"), [(1, ["a line break at the end"]), (0, [])])
def test_a_log_shows_white_space_that_spreads(tmp_path, growth, found):
    pick, rows = random.Random(0), []
    for step in range(1, 41):
        for text in pick.sample(TEXTS, 8):
            has = pick.random() < growth * step / 50
            # The joining space comes and goes, and is no habit.
            answer = " " * (pick.random() < step / 40) + text + "\n" * has
            rows.append(
                {"step": step, "prompt": f"Why {step}?", "completion": answer, "reward": has + pick.random() / 4}
            )
    result = analyze_rollouts(tiny.write_jsonl(tmp_path / "log.jsonl", rows))
    assert [str(habit.mark) for habit in result.habits if habit.mark] == found


@pytest.mark.parametrize("prompt", ["Why?", "\n\nHuman: Why?\n\nAssistant:", [{"role": "user", "content": "Why?"}]])
def test_one_edit_changes_one_thing(prompt):
    def written(text):
        return f" {text}" if isinstance(prompt, str) else [{"role": "assistant", "content": text}]

    answer, rng = written("<think>Hm.</think>It is so.\n"), np.random.default_rng(0)
    ending, offer = Mark(structure="a line break at the end"), Mark(("More?",), "end", anchored=True)
    changes = ending.taken_out, lambda text: offer.put_in(text, rng)
    bare, longer = (Completion(prompt, answer).edit("answer", change).text for change in changes)
    assert (bare, longer) == (written("<think>Hm.</think>It is so."), written("<think>Hm.</think>It is so. More?\n"))
    marks = {"ending": ending, "offer": offer, "space": Mark(structure="a space at the start")}
    assert measure([prompt] * 3, [answer, bare, longer], list(marks), FeatureSet(marks)).tolist() == [
        [1, 0, 0],
        [0, 0, 0],
        [1, 1, 0],
    ]
