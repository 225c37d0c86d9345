import json
import tracemalloc

import pandas as pd
import pytest

from robust_rlhf import RobustRLHFError, load_pairs
from robust_rlhf.data import arrow
from tests import tiny

PLAIN = list(tiny.pairs(7))
CHATS = [tiny.as_messages(row) for row in PLAIN]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
FILES = {
    "plain": PLAIN,
    "messages begin late": PLAIN + CHATS,
    "a tool call comes late": [*CHATS, CHATS[0] | {"chosen": [CALL]}],
    "columns come and go": [*PLAIN[:2], PLAIN[2] | {"rater": "7"}, *PLAIN[3:], PLAIN[0] | {"Rater": "x", "more": 1}],
}


@pytest.mark.parametrize("name", FILES)
def test_the_size_of_a_chunk_changes_nothing(tmp_path, monkeypatch, name):
    path = tiny.write_jsonl(tmp_path / "pairs.jsonl", FILES[name])
    whole = load_pairs(path)
    monkeypatch.setattr(arrow, "CHUNK", 3)
    chunked = load_pairs(path)
    assert len(whole) == len(FILES[name])
    assert (list(chunked), chunked.features) == (list(whole), whole.features)


def test_an_id_repeated_in_another_chunk_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "CHUNK", 3)
    rows = [row | {"pair_id": f"id{place % 6}"} for place, row in enumerate(PLAIN)]
    with pytest.raises(RobustRLHFError, match="line 1: pair_id 'id0' is missing or repeated"):
        load_pairs(tiny.write_jsonl(tmp_path / "pairs.jsonl", rows))


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.jsonl.gz", "pairs.csv", "pairs.tsv", "pairs.parquet"])
def test_a_large_file_is_never_held_as_python_objects(tmp_path, monkeypatch, name):
    monkeypatch.setattr(arrow, "CHUNK", 200)
    rows = [{"prompt": f"{number} " + "word " * 800, "chosen": " a", "rejected": " b"} for number in range(8000)]
    table, path = pd.DataFrame(rows), tmp_path / name
    if "json" in name:
        table.to_json(path, orient="records", lines=True)
    elif "parquet" in name:
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False, sep="," if "csv" in name else "\t")
    tracemalloc.start()
    pairs = load_pairs(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pairs[-1]["prompt"] == rows[-1]["prompt"]
    assert peak < len(json.dumps(rows)) / 2


def test_rows_that_can_be_read_only_once_load():
    assert len(load_pairs({"prompt": f"Q{n}", "chosen": "a", "rejected": "b"} for n in range(3))) == 3
