"""A reward function of TRL, verl, EasyR1 or OpenRLHF as a `Reward`, called as its own trainer would call it."""

import asyncio
import inspect
import sysconfig
import threading
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robust_rlhf import scoring
from robust_rlhf.errors import ConfigError, RewardError, RobustRLHFError
from robust_rlhf.scoring.identity import reward_identity
from robust_rlhf.scoring.reward import BARE, NO_ROW, OUR_COLUMNS, RAISED, Exchanges, Reward, Scored, raw_text
from robust_rlhf.text.columns import ANSWER_COLUMNS
from robust_rlhf.text.conversation import Style, restyle_prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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


_ROWS_TRIED = 32
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parent))


class FunctionReward(Reward):
    """A function, sync or async, that is called as its own trainer would call it.

    Args:
        function: the function, or a factory that returns it.
        arguments: those of the factory, or further keyword arguments of the function.
        style: "chat" if it reads messages, "plain" if it reads strings. By default it gets the form that the data has,
            and the other one if it cannot read that.
        tokenizer: a tokenizer or its name, to make `completion_ids` where no trainer supplies them.
    """

    may_abstain = True
    _heeds = ("sharded", "probing", "plain_strings")

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        arguments: Mapping[str, Any] | None = None,
        style: Style | None = None,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
    ) -> None:
        if not callable(function):
            raise ConfigError(f"{function!r} is not a function.")
        self.function = _built(function, arguments or {})
        # Taken now, before calls fill any cache that the function holds.
        self._code = reward_identity(self.function)
        named = getattr(self.function, "func", self.function)
        self.name = getattr(named, "__name__", type(named).__name__)
        self._policy_tokenizer = scoring.load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        self._given_style, self._caller = style, caller_of(self.function)
        # Copies share these two. The first says, for strings and for messages, which form the function reads.
        self._styles: dict[bool, Style] = {}
        self._errors: Counter[str] = Counter()

    @property
    def is_as_trl_calls_it(self) -> bool:
        """Whether a trainer would get the same scores from the bare function."""
        return not (self.penalty or self._given_style) and self._caller is call_as_trl

    @property
    def conversation_style(self) -> Style | None:
        return "chat" if self._given_style in (None, "chat") and not self.plain_strings else None

    def notes(self) -> list[str]:
        count, kinds = self._errors.total(), " or ".join(self._errors)
        return [f"{self.name} raised {kinds} on {count:,} texts that we wrote, which have no score."] if count else []

    def evaluate(self, texts: Exchanges) -> Scored:
        if BARE in texts.columns:
            sides = zip(texts.completions, texts.columns[BARE], strict=True)
            texts = replace(texts, completions=[bare if bare and isinstance(c, str) else c for c, bare in sides])
        rowless = np.array(texts.columns.get(NO_ROW, [None] * len(texts)), bool)
        if not rowless.any():
            return self._in_its_style(texts)
        own, others = np.flatnonzero(~rowless).tolist(), np.flatnonzero(rowless).tolist()
        scored = [self._in_its_style(texts.take(own))] if own else []
        return Scored.joined([*scored, self._without_row(texts.take(others))]).take(np.argsort(own + others).tolist())

    def _without_row(self, texts: Exchanges) -> Scored:
        """A function that needs a row of the data does not apply to a text that has none."""
        texts = replace(texts, columns={name: v for name, v in texts.columns.items() if name == "completion_ids"})
        try:
            if self._caller is call_as_trl:
                return self.using(probing=False)._in_its_style(texts)
        except RobustRLHFError:
            pass
        return Scored(np.full(len(texts), np.nan))

    def _in_its_style(self, texts: Exchanges) -> Scored:
        is_chat = not isinstance(texts.prompts[0], str)
        own: Style = "chat" if is_chat else "plain"
        if style := self._given_style or (self._styles.get(is_chat) if self._caller is call_as_trl else own):
            return self._row_by_row_if_it_raises(texts, style)
        styles: list[Style] = [own, "plain" if is_chat else "chat"]
        unread, errors = None, dict[Style, RewardError]()
        # One text may break a function in the form that it does read, so single rows are tried too.
        singles = range(0, len(texts), 1 + len(texts) // _ROWS_TRIED) if len(texts) > 1 else ()
        for rows in (texts, *(texts.take([row]) for row in singles)):
            for style in styles:
                # `len(completion)` fails on no form, and counts messages. So it matters whether one was looked into.
                read: list[Any] = [True] if style == "plain" or (is_chat and "trainer_state" in texts.columns) else []
                try:
                    scored = self._call(rows, style, None if read else read)
                except RewardError as error:
                    errors.setdefault(style, error)
                    continue
                if read:
                    self._styles[is_chat] = style
                    return scored if rows is texts else self._row_by_row_if_it_raises(texts, style)
                unread = unread or (scored if is_chat and rows is texts else None)
        if unread:
            return unread
        # These two errors are what the wrong form gives, so any other is the function's own.
        fitting = [form for form, e in errors.items() if not isinstance(e.__cause__, TypeError | AttributeError)]
        if len(fitting) == 1 or self.probing:
            return self._row_by_row_if_it_raises(texts, [*fitting, own][0])
        tried = (f"Given {'messages' if style == 'chat' else 'strings'}, {error}" for style, error in errors.items())
        raise RewardError(f"{' '.join(tried)} {texts.quoted(0)}") from errors[own].__cause__

    def _row_by_row_if_it_raises(self, texts: Exchanges, style: Style) -> Scored:
        try:
            return self._call(texts, style)
        except RewardError as error:
            failure = error
        pieces = [self._one_row(texts.take([row]), style) for row in range(len(texts))]
        if not any(RAISED in piece.extras for piece in pieces):
            raise failure
        return Scored.joined(pieces)

    def _one_row(self, text: Exchanges, style: Style) -> Scored:
        try:
            return self._call(text, style)
        except RewardError as error:
            if not self.probing:
                raise RewardError(f"{error} {text.quoted(0)}") from error.__cause__
            self._errors[type(error.__cause__).__name__] += 1
            return Scored(np.array([np.nan]), extras={RAISED: [str(error)]})

    def _call(self, texts: Exchanges, style: Style, read: list[Any] | None = None) -> Scored:
        if self._caller is not call_as_trl or all(isinstance(p, str) == (style != "chat") for p in texts.prompts):
            given = texts
        elif style == "chat":
            given = texts.restyled(style)
        else:
            prompts = [restyle_prompt(prompt, style) for prompt in texts.prompts]
            given = replace(texts, prompts=prompts, completions=list(map(raw_text, texts.completions)))
        if read is not None:
            watched: list[Any] = [
                [[_WatchedMessage(m, read) for m in text] for text in side]
                for side in (given.prompts, given.completions)
            ]
            given = replace(given, prompts=watched[0], completions=watched[1])
        try:
            scores, extras = self._caller(self.function, given)
        except MissingColumnError as error:
            raise ConfigError(f"{self.name} {error}") from None
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = max(reversed(frames), key=lambda frame: not frame.filename.startswith(_LIBRARIES))
            raise RewardError(f"{self.name} raised {error!r} at {place.filename}:{place.lineno}.") from error
        return Scored(self._numbers(scores, texts), extras=extras)

    def _settings(self) -> Any:
        return self._code, self._given_style


def _built(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[..., Any]:
    if takes_texts(function):
        return partial(function, **arguments) if arguments else function
    name = getattr(function, "__name__", function)
    try:
        made = function(**arguments)
    except TypeError as error:
        made = error
    if not callable(made):
        raise ConfigError(
            f"{name} takes no `completions`, so it was called as a factory of a reward function, which gave {made!r}. "
            "Give a factory's options under `arguments` in a spec, or as in 'module:factory(size=3)'."
        )
    return made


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
