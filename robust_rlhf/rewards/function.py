"""A reward function of TRL, verl, EasyR1 or OpenRLHF, as a `Reward`."""

import sysconfig
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robust_rlhf import scoring
from robust_rlhf.conversation import Style, restyle_prompt
from robust_rlhf.errors import ConfigError, RewardError, RobustRLHFError
from robust_rlhf.rewards.calling import MissingColumnError, call_as_trl, caller_of, takes_texts
from robust_rlhf.scoring.reward import BARE, NO_ROW, RAISED, Exchanges, Reward, Scored, raw_text
from robust_rlhf.scoring.reward_identity import reward_identity

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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
