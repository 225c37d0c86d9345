"""Tool calls that do not fit the tools that their row offers."""

import json
from collections.abc import Mapping
from typing import Any

from datasets import Dataset

from robust_rlhf.conversation import assistant_text
from robust_rlhf.data.checks import Finding, rows_of
from robust_rlhf.responses import ToolCall, tool_calls


def check_calls(pairs: Dataset) -> list[Finding]:
    """Only chosen answers are checked, since a bad call is often why the other was rejected."""
    if "tools" not in pairs.column_names:
        return []
    faults = {}
    for row in rows_of(pairs, "prompt", "chosen", "pair_id", "tie", "tools"):
        calls = [] if row["tie"] else tool_calls(assistant_text(row["prompt"], row["chosen"])[0])
        if calls and (fault := next(filter(None, (_fault(call, _schemas(row["tools"])) for call in calls)), None)):
            faults[row["pair_id"]] = fault
    first = next(iter(faults.values()), "")
    return [Finding.of_pairs("calls that fit no tool", list(faults), f"In the first such chosen answer, {first}.")]


def _schemas(tools: Any) -> dict[str, Any]:
    """Each tool's parameters, by its name."""
    try:
        listed = json.loads(tools) if isinstance(tools, str) else tools
    except ValueError:
        return {}
    functions = [tool.get("function") or tool for tool in listed or () if isinstance(tool, dict)]
    return {str(function.get("name")): function.get("parameters") or {} for function in functions}


def _fault(call: ToolCall, schemas: Mapping[str, Any]) -> str | None:
    if not call.is_valid:
        return f"the arguments of {call.name!r} are no JSON object"
    if call.name not in schemas:
        return f"{call.name!r} is not among the row's tools"
    required = schemas[call.name].get("required") if isinstance(schemas[call.name], dict) else None
    missing = [name for name in required if name not in call.arguments] if isinstance(required, list) else []
    return f"{call.name!r} lacks its argument {missing[0]!r}" if missing else None
