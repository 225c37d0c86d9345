import pytest

from robust_rlhf.report.training import HeldOut, Setting, training_summary, training_verdict
from robust_rlhf.stats.intervals import Estimate
from robust_rlhf.trainers.summary import TrainingResult


def result_of(alarms=None, **logged):
    return TrainingResult("base", 9, [{"step": 9, "shortcuts/alarms": 0, **logged}], alarms or {}, {})


@pytest.mark.parametrize(
    ("accuracy", "seen", "alarms", "opening", "command"),
    [
        (0.8, 0.82, {}, "Held-out accuracy is 80%", "audit"),
        (0.8, 0.99, {}, "Held-out accuracy is 80%", "memorization"),
        (0.8, 0.82, {"length": 3}, "Held-out accuracy is 80%", "run"),
        (0.6, 0.6, {}, "No better than taking the longer answer.", "audit"),
        (0.53, 0.99, {"length": 3}, "No better than chance", "check"),
    ],
)
def test_the_next_command_follows_from_what_is_wrong(accuracy, seen, alarms, opening, command):
    held_out = HeldOut(Estimate(accuracy, accuracy - 0.05, accuracy + 0.05, n=400), longer_wins=0.65)
    result = result_of(alarms, **{"memorization/final_seen_accuracy": seen})
    outcome, found, then = training_summary(result, Setting("out", False, True, held_out, saved=True))
    assert outcome.startswith(f"Outcome: {opening}")
    assert ("memorizes" in found, "length (step 3)" in found) == (seen > 0.9, bool(alarms))
    assert then.startswith(f"Next: robust-rlhf {command} ")


@pytest.mark.parametrize(("error", "said"), [(0.0, True), (0.03, False)])
def test_a_lucky_sample_of_seen_pairs_is_not_called_memorization(error, said):
    setting = Setting("out", False, True, HeldOut(Estimate(0.7, 0.66, 0.74, n=500)), seen_error=error)
    found = training_summary(result_of(**{"memorization/final_seen_accuracy": 0.82}), setting)[1]
    assert ("memorizes" in found) == said


@pytest.mark.parametrize("reliance", [0.0, 0.6])
def test_no_alarm_is_not_reported_as_no_shortcut(reliance):
    (said,) = training_verdict(
        result_of(**{"shortcuts/length/reliance": reliance, "shortcuts/length/label_association": 0.5})
    )
    assert "no alarm for reliance beyond the labels" in said
    assert ("follows length" in said) == bool(reliance)
