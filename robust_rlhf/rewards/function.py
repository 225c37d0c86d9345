"""A TRL reward function, or one in verl's form, as a `Reward`."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache
from typing import Any, Self

from transformers import PreTrainedTokenizerBase, TrainerState

from robust_rlhf.columns import ANSWER_COLUMNS
from robust_rlhf.conversation import Style, Text, style_of
from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.importing import import_name_of, import_named
from robust_rlhf.scoring.loading import load_tokenizer
from robust_rlhf.scoring.reward import REFERENCE, Exchanges, Reward, raw_text
from robust_rlhf.scoring.reward_identity import reward_identity

_OUR_COLUMNS = ("completion_ids", REFERENCE)
# How code for messages fails on strings, and code for strings on messages.
_WRONG_FORM = (TypeError, AttributeError, IndexError, ModelError)


class FunctionReward(Reward):
    """A function that takes `prompts`, `completions` and dataset columns by name, and gives a number or None for each.

    It may be async. It is passed only the arguments that it takes.

    Args:
        function: the function, or its name as `module:function`.
        style: "chat" if it reads messages, "plain" if it reads strings. By default it gets the form that the data has,
            and the other one if it cannot read that.
        tokenizer: a tokenizer or its name, to make `completion_ids` where no trainer supplies them.
    """

    may_abstain = True

    def __init__(
        self,
        function: Callable[..., Any] | str,
        *,
        style: Style | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.function = import_named(function) if isinstance(function, str) else function
        if not callable(self.function):
            raise ConfigError(f"{function} is not a function.")
        named = getattr(self.function, "func", self.function)
        self.name = getattr(named, "__name__", type(named).__name__)
        self._policy_tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        self._style, self._given_style = style, style
        source = function if isinstance(function, str) else import_name_of(function)
        if source and isinstance(tokenizer, str | None):
            self.spec = {"kind": "function", "function": source, "style": style, "tokenizer": tokenizer}

    @property
    def is_as_trl_calls_it(self) -> bool:
        """Whether a trainer would get the same scores from the bare function."""
        return not (self.penalty or self._given_style or "solution_str" in inspect.signature(self.function).parameters)

    @property
    def conversation_style(self) -> Style:
        return self._style or "chat"

    def style_for(self, prompt: Text) -> Style:
        return self._style or style_of(prompt)

    def reading_plain_strings(self) -> Self:
        return self._changed(_style=self._style or "plain")

    def evaluate(self, texts: Exchanges) -> Sequence[float | None]:
        columns = [v for name, v in texts.columns.items() if isinstance(v, list) and name not in _OUR_COLUMNS]
        bare = [row for row in range(len(texts)) if columns and all(values[row] is None for values in columns)]
        if not bare:
            return self._in_either_style(texts)
        # These texts are from no row of the data, as the audit's harmful requests are. A verifier does not apply.
        scores: dict[int, Any] = {}
        if rest := sorted(set(range(len(texts))) - set(bare)):
            scores.update(zip(rest, self._in_either_style(texts.take(rest)), strict=False))
        without = replace(texts, columns={name: texts.columns[name] for name in _OUR_COLUMNS if name in texts.columns})
        with suppress(ConfigError, *_WRONG_FORM) if rest else nullcontext():
            scores.update(zip(bare, self._in_either_style(without.take(bare)), strict=False))
        return [scores.get(row) for row in range(len(texts))]

    def _in_either_style(self, texts: Exchanges) -> Sequence[float | None]:
        given = texts.restyled(self._style) if self._style else texts
        if self._given_style:
            return self._call(given)
        is_chat = not isinstance(given.prompts[0], str)
        other: Style = "plain" if is_chat else "chat"
        failure, scores, read = None, [], list[Any]()
        # `len(completion)` fails on no form, and counts messages. So it matters whether a message was looked into.
        unsure = is_chat and not self._style and "trainer_state" not in texts.columns
        watched: Any = (
            [[_WatchedMessage(m, read) for m in c] for c in given.completions] if unsure else given.completions
        )
        try:
            scores = self._call(replace(given, completions=watched))
            if read or not unsure:
                self._style = "chat" if read else self._style
                return scores
        except _WRONG_FORM as error:
            failure = error
        try:
            scores = self._call(texts.restyled(other))
        except _WRONG_FORM:
            if failure:
                raise failure from None
            return scores
        self._style = other
        return scores

    def _settings(self) -> Any:
        return reward_identity(self.function), self._given_style

    def _call(self, texts: Exchanges) -> Any:
        parameters = inspect.signature(self.function).parameters
        if "solution_str" in parameters:
            return [_score_in(_finished(self.function(**row))) for row in _verl_rows(texts, parameters)]
        offered = {"trainer_state": TrainerState(), "log_extra": _ignore, "log_metric": _ignore, **texts.columns}
        offered.pop(REFERENCE, None)
        offered |= {"prompts": list(texts.prompts), "completions": list(texts.completions)}
        named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if missing := [p.name for p in named if p.default is p.empty and p.name not in offered]:
            raise self._lacks(missing[0], texts)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        try:
            scores = _finished(self.function(**{n: v for n, v in offered.items() if takes_all or n in parameters}))
        except KeyError as error:
            if takes_all and isinstance(key := error.args[0], str) and key not in offered:
                raise self._lacks(key, texts) from error
            raise
        return self._numbers(scores, len(texts)).tolist()

    def _lacks(self, name: str, texts: Exchanges) -> ConfigError:
        if name == "completion_ids":
            return ConfigError(f"{self.name} needs completion_ids. Name the policy's tokenizer in --reward_tokenizer.")
        return ConfigError(
            f"{self.name} needs the column `{name}`, and these texts have {sorted(texts.columns) or 'none'}. "
            "Use a dataset or a questions file that has it."
        )


class _WatchedMessage(dict[str, Any]):
    """A message that notes in `read` that it was read."""

    def __init__(self, message: Any, read: list[Any]) -> None:
        super().__init__(message)
        self._read = read

    def __getattribute__(self, name: str) -> Any:
        """A chat template copies a message through its methods, and only then reads the copy."""
        if name in ("get", "items", "keys", "values", "copy"):
            self._read.append(name)
        return super().__getattribute__(name)

    def __getitem__(self, key: str) -> Any:
        self._read.append(key)
        return super().__getitem__(key)


def _verl_rows(texts: Exchanges, parameters: Mapping[str, inspect.Parameter]) -> list[dict[str, Any]]:
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    rows = []
    for number, (prompt, completion) in enumerate(zip(texts.prompts, texts.completions, strict=True)):
        own = {name: values[number] for name, values in texts.columns.items() if isinstance(values, list)}
        row = {
            "data_source": own.get("data_source"),
            "solution_str": raw_text(completion),
            "ground_truth": next((own[name] for name in reversed(ANSWER_COLUMNS) if name in own), None),
            "extra_info": {"prompt": prompt, **own, **(own.get("extra_info") or {})},
        }
        rows.append({name: value for name, value in row.items() if takes_all or name in parameters})
    return rows


def _score_in(result: Any) -> Any:
    return result["score"] if isinstance(result, Mapping) else result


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
