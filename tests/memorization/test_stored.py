"""Files that released versions wrote. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from robust_rlhf.io.storage import FORMATS, read_json, read_table, write_json
from robust_rlhf.memorization.drivers import MemorizationResult
from robust_rlhf.memorization.estimate import load_scores
from robust_rlhf.pipeline import ensemble  # noqa: F401  It registers the formats of unfinished work.
from robust_rlhf.pipeline.remedies import RemediesResult, RepairedPairs
from robust_rlhf.report.card import CardFacts, update_card
from tests.test_stored import without_later_fields

V1 = Path(__file__).parents[1] / "stored/v1/memorization"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("result.json", MemorizationResult),
        ("repair_result.json", RepairedPairs),
        ("remedies_result.json", RemediesResult),
        ("card.json", CardFacts),
    ],
)
def test_a_record_opens_whole(tmp_path, name, kind):
    write_json(tmp_path / name, read_json(V1 / name, kind))
    stored = json.loads((V1 / name).read_bytes())
    assert without_later_fields(json.loads((tmp_path / name).read_bytes()), stored) == stored


@pytest.mark.parametrize(
    ("name", "kind", "column"),
    [
        ("tokens", "PairTokens", "chosen_ids"),
        ("states", "PairHeadInputs", "rejected"),
        ("rewards", "MemberRewards", "held_out"),
        ("margins", "TestMargins", "wrong way"),
    ],
)
def test_unfinished_work_opens(name, kind, column):
    assert len(read_table(V1 / f"{name}.parquet", FORMATS[kind])[column]) == 6


def test_scores_rank_and_a_card_can_be_added_to(tmp_path):
    assert load_scores(V1).most_memorized()["cm"].is_monotonic_decreasing
    shutil.copy(V1 / "card.json", tmp_path)
    assert "from 5 models" in update_card(tmp_path, repairs=["a shaping"]).read_text()
