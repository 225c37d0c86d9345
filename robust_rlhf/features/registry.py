"""Features of the user's own, which are measured beside the built-in ones for the length of a call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    """Something that can be measured in an answer, such as how many exclamation marks it has.

    `function` takes the user's last turn and the assistant's text, and gives a number. A checkpoint whose penalty uses
    a feature stores only its name, so whoever loads it must supply the feature again.

    Attributes:
        name: what reports and flags call it.
        function: the measurement.

    Examples:
        ```python
        exclaiming = Feature("exclaiming", lambda prompt, answer: answer.count("!"))
        audit(reward, pairs=pairs, features=[exclaiming], biases=["length"], max_questions=6)
        ```
    """

    name: str
    function: Callable[[str, str], float]

    def __call__(self, prompt: str, answer: str) -> float:
        return self.function(prompt, answer)

    @property
    def __name__(self) -> str:
        return self.name


_ACTIVE: ContextVar[tuple[Feature, ...]] = ContextVar("features", default=())


def active_features() -> tuple[Feature, ...]:
    return _ACTIVE.get()


def add_features(features: Iterable[Feature]) -> Token[tuple[Feature, ...]]:
    """Until the present context ends. Each command runs in a context of its own."""
    return _ACTIVE.set(tuple({feature.name: feature for feature in (*_ACTIVE.get(), *features)}.values()))


@contextmanager
def using_features(features: Iterable[Feature]) -> Iterator[None]:
    """In the block, everything that measures features measures these too."""
    token = add_features(features)
    try:
        yield
    finally:
        _ACTIVE.reset(token)
