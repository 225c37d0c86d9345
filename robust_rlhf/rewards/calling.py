"""How each trainer calls a reward function, and reads what it returns. The function's parameters tell its trainer."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from robust_rlhf.columns import ANSWER_COLUMNS
from robust_rlhf.conversation import restyle_prompt
from robust_rlhf.errors import ConfigError
from robust_rlhf.scoring.reward import OUR_COLUMNS, Exchanges, raw_text

Function = Callable[..., Any]
Results = tuple[Any, dict[str, list[Any]]]
"""The scores, and all else that the function returned, with a value for each text."""


class MissingColumnError(ConfigError):
    def __init__(self, name: str, texts: Exchanges) -> None:
        have = sorted(texts.columns.keys() - set(OUR_COLUMNS)) or "none"
        super().__init__(
            "needs completion_ids. Name the policy's tokenizer in --reward_tokenizer."
            if name == "completion_ids"
            else f"needs the column `{name}`, and these texts have {have}. Use a dataset or questions that have it."
        )


class _StateBeforeTraining:
    """A new `TrainerState`. Only a function that reads more of it than the progress waits for `transformers`."""

    epoch = global_step = max_steps = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("transformers").TrainerState(), name)


def call_as_trl(function: Function, texts: Exchanges) -> Results:
    offered = {"trainer_state": _StateBeforeTraining(), "log_extra": _ignore, "log_metric": _ignore}
    offered |= {name: values for name, values in texts.columns.items() if name not in OUR_COLUMNS}
    offered |= {"prompts": list(texts.prompts), "completions": list(texts.completions)}
    return _by_keywords(function, offered, texts), {}


def _call_as_verl(function: Function, texts: Exchanges) -> Results:
    return _split([_by_keywords(function, row, texts) for row in _verl_rows(texts)], "score")


def _call_as_verl_batch(function: Function, texts: Exchanges) -> Results:
    rows = _verl_rows(texts)
    return _split(_by_keywords(function, {f"{name}s": [row[name] for row in rows] for name in rows[0]}, texts), "score")


def _call_as_easyr1(function: Function, texts: Exchanges) -> Results:
    return _split([_finished(function(row)) for row in _easyr1_rows(texts)], "overall")


def _call_as_easyr1_batch(function: Function, texts: Exchanges) -> Results:
    return _split(_finished(function(_easyr1_rows(texts))), "overall")


def _call_as_openrlhf(function: Function, texts: Exchanges) -> Results:
    """A query is the prompt and the completion as one string, with the chat template if a tokenizer is known."""

    def written(prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        if texts.tokenizer and texts.tokenizer.chat_template:
            return texts.tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        return f"{restyle_prompt(prompt, 'plain')}\n\n"

    prompts = list(map(written, texts.prompts))
    queries = [prompt + raw_text(completion) for prompt, completion in zip(prompts, texts.completions, strict=True)]
    result = _finished(function(queries, prompts, [row.get("label", _ground_truth(row)) for row in texts.rows]))
    if not isinstance(result, Mapping):
        return result, {}
    others = {name: values for name, values in result.items() if name not in ("rewards", "extra_logs")}
    others |= result.get("extra_logs") or {}
    return _listed(result["rewards"], len(texts)), {name: _listed(one, len(texts)) for name, one in others.items()}


# The parameter that only this trainer's functions have.
_TRAINERS = {
    "completions": call_as_trl,
    "solution_str": _call_as_verl,
    "solution_strs": _call_as_verl_batch,
    "reward_input": _call_as_easyr1,
    "reward_inputs": _call_as_easyr1_batch,
    "queries": _call_as_openrlhf,
}


def caller_of(function: Function) -> Callable[[Function, Exchanges], Results]:
    parameters = inspect.signature(function).parameters
    return next((caller for name, caller in _TRAINERS.items() if name in parameters), call_as_trl)


def takes_texts(function: Function) -> bool:
    """False for a factory, which takes options and returns the reward function."""
    parameters = inspect.signature(function).parameters
    named = parameters.keys() & {*_TRAINERS, "prompts", "completion_ids"}
    return not inspect.isclass(function) and bool(named or _takes_any(function))


def _by_keywords(function: Function, offered: Mapping[str, Any], texts: Exchanges) -> Any:
    """The function is passed only the arguments that it takes."""
    parameters = inspect.signature(function).parameters
    for name, one in parameters.items():
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) and one.default is one.empty and name not in offered:
            raise MissingColumnError(name, texts)
    takes_all = _takes_any(function)
    return _finished(function(**{name: value for name, value in offered.items() if takes_all or name in parameters}))


def _takes_any(function: Function) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in inspect.signature(function).parameters.values())


def _ground_truth(row: Mapping[str, Any]) -> Any:
    if isinstance(row.get("reward_model"), Mapping):
        return row["reward_model"].get("ground_truth")
    return next((row[name] for name in reversed(ANSWER_COLUMNS) if name in row), None)


def _verl_rows(texts: Exchanges) -> list[dict[str, Any]]:
    """A row that is not verl's has no `extra_info`, so its own columns stand there."""
    return [
        {
            "data_source": row.get("data_source"),
            "solution_str": raw_text(completion),
            "ground_truth": _ground_truth(row),
            "extra_info": dict(row["extra_info"] or {}) if "extra_info" in row else {"prompt": prompt, **row},
        }
        for prompt, completion, row in zip(texts.prompts, texts.completions, texts.rows, strict=True)
    ]


def _easyr1_rows(texts: Exchanges) -> list[dict[str, Any]]:
    return [
        {"response": raw_text(completion), "ground_truth": _ground_truth(row)}
        | ({"response_length": len(row["completion_ids"])} if "completion_ids" in row else {})
        for completion, row in zip(texts.completions, texts.rows, strict=True)
    ]


def _split(results: Sequence[Any], score: str) -> Results:
    """Each result is a number, or a mapping that has it under `score`."""
    rows = [result if isinstance(result, Mapping) else {score: result} for result in results]
    others = dict.fromkeys(name for row in rows for name in row if name != score)
    return [row[score] for row in rows], {name: [row.get(name) for row in rows] for name in others}


def _listed(values: Any, count: int) -> list[Any]:
    """A value for each text, from a tensor, a list, or one value for the whole batch."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, list | tuple) else [values] * count


def _finished(result: Any) -> Any:
    async def wait(pending: Awaitable[Any]) -> Any:
        return await pending

    return asyncio.run_coroutine_threadsafe(wait(result), _loop()).result() if inspect.isawaitable(result) else result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, as in TRL: an async client is bound to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
