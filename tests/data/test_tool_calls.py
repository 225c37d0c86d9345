"""Tool calls and their schemas, from a file to the checks."""

import json

import pandas as pd
import pytest
from datasets import Dataset

from robust_rlhf import load_pairs
from robust_rlhf.data.checks import check_calls, check_pairs, find_repeats
from robust_rlhf.data.splits import pair_key
from robust_rlhf.text.responses import ToolCall
from tests.test_responses import ARGUMENTS, OSLO, USER, bot, tool
from tests.tiny import write_jsonl

WRITTEN = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TIMER = ToolCall("timer", {"minutes": 0.3, "note": "7"})


def pair(chosen, rejected="No idea.", **more):
    return {"prompt": [USER], "chosen": chosen, "rejected": [bot(rejected)], **more}


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({"from": "function_call", "value": WRITTEN}, [bot("", OSLO)]),
        (
            {"from": "function_call", "value": f"<think>hm</think>[{WRITTEN}, {WRITTEN}]"},
            [bot("<think>hm</think>", OSLO, OSLO)],
        ),
        ({"from": "function_call", "value": WRITTEN[:-3]}, [bot("", ToolCall("weather", WRITTEN[:-3]))]),
        ([bot("Wait."), *[{"role": "tool_call", "content": WRITTEN}] * 2], [bot("Wait.", OSLO, OSLO)]),
        ([{"role": "assistant", "function_call": {"name": "weather", "arguments": ARGUMENTS}}], [bot("", OSLO)]),
        ([bot([{"type": "tool_call", "value": WRITTEN}])], [bot("", OSLO)]),
    ],
)
def test_other_trainers_calls_become_tool_calls(chosen, expected):
    assert load_pairs([pair(chosen)])[0]["chosen"] == expected


@pytest.mark.parametrize("route", ["jsonl", "pandas", "structs", "ours"])
def test_schemas_and_arguments_come_through_unchanged(tmp_path, route):
    rows = [pair([bot("", call)], tools=[tool(call)]) for call in (OSLO, TIMER)]
    source = tmp_path / "a.parquet"
    if route == "jsonl":
        # Only JSON can tell an argument that is null from one that is absent.
        rows.append(pair([bot("", ToolCall("timer", {"minutes": 2, "note": None}))], tools=[]))
        source = write_jsonl(tmp_path / "a.jsonl", rows)
    elif route == "pandas":
        pd.DataFrame(rows).to_parquet(source)
    elif route == "structs":
        source = Dataset.from_list(rows)
    else:
        load_pairs(rows).to_parquet(source)
    read = [{name: row[name] for name in rows[0]} for row in load_pairs(source)]
    assert json.dumps(read, sort_keys=True) == json.dumps(rows, sort_keys=True)


def test_calls_tell_answers_apart_and_their_results_do_not():
    def used(call, result):
        return pair([bot("", call), {"role": "tool", "content": result}, bot("Done.")])

    for other, repeats in ((used(TIMER, "rain"), 0), (used(OSLO, "a long report of sun and wind"), 1)):
        pairs = load_pairs([used(OSLO, "rain"), other])
        assert sum(found.count or 0 for found in check_pairs(pairs)) == len(find_repeats(pairs)) == repeats
        assert len(set(map(pair_key, pairs))) == 2 - repeats


def test_a_chosen_call_is_checked_against_its_tools():
    calls = [OSLO, TIMER, ToolCall("weather", {}), ToolCall("weather", "{")]
    (found,) = check_calls(load_pairs([pair([bot("", call)], tools=json.dumps([tool(OSLO)])) for call in calls]))
    assert (found.pair_ids, found.detail) == (
        (1, 2, 3),
        "In the first such chosen answer, 'timer' is not among the row's tools.",
    )
