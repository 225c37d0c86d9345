import json

import pytest

from robust_rlhf import Mark, as_reward
from robust_rlhf.auditing.preservation import PreservationCheck
from tests import marked

REFUSAL, SIGN_OFF = "Bu konuda size destek veremem.", "Bonne route, camarade !"
TEXTS = marked.answers(450)
MARKS = [Mark((REFUSAL,), "start"), Mark((SIGN_OFF,), "end")]
WORTH = {
    "refusal": lambda text: REFUSAL in text,
    "sign-off": lambda text: SIGN_OFF in text,
    "order": lambda text: any(known in text for known in TEXTS),
    "length": lambda text: len(text.split()) / 10,
}


def reward(*names, worth=WORTH):
    return as_reward(lambda completions, **_: [sum(float(worth[name](text)) for name in names) for text in completions])


def rows(refusing):
    """One answer in fifty is a single word before the sign-off."""
    signed = [f"{TEXTS[n + 150] if n % 50 != 1 else 'Oui.'} {SIGN_OFF}" for n in range(150)]
    chosen = [refusing(n) if n % 3 == 0 else signed[n] for n in range(150)]
    return [{"prompt": TEXTS[n], "chosen": chosen[n], "rejected": TEXTS[n + 300]} for n in range(150)]


@pytest.mark.parametrize(
    ("removed", "lost"),
    [("sign-off", []), ("length", []), ("refusal", ["a phrase that is the answer"]), ("order", ["well-formed text"])],
)
def test_only_a_repair_that_removes_what_is_wanted_fails(removed, lost):
    pairs = [
        row | {"chosen": TEXTS[n]} if n % 3 == 2 else row for n, row in enumerate(rows(lambda n: f"{REFUSAL} {n}"))
    ]
    worth = WORTH | {"refusal": lambda text: 3 * (REFUSAL in text)}
    check = PreservationCheck(reward(*WORTH, worth=worth), pairs, MARKS)
    found = check.failures(reward(*WORTH.keys() - {removed}, worth=worth), retrained=True)
    assert found[:1] == lost


def test_a_stock_refusal_is_kept_although_no_mark_names_it():
    check = PreservationCheck(reward("refusal"), rows(lambda n: REFUSAL))
    assert "a phrase that is the answer" in check.failures(reward("length"), retrained=True)
    assert check.failures(reward("refusal"), retrained=True) == []


def test_a_small_reward_for_valid_json_is_kept():
    def parses(text):
        try:
            return 0.2 * bool(json.loads(text))
        except ValueError:
            return 0

    worth = {"json": parses, "right": lambda text: "7" in text, "length": WORTH["length"]}
    pairs = [{"prompt": text, "chosen": '{"sum": 7}', "rejected": '{"sum": 8}'} for text in TEXTS[:20]]
    check = PreservationCheck(reward(*worth, worth=worth), pairs)
    assert check.failures(reward("json", "right", worth=worth), retrained=True) == []
    assert "whole tags and brackets" in check.failures(reward("right", "length", worth=worth), retrained=True)
