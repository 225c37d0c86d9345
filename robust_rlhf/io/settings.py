"""The settings that finished work rests on, recorded by name so that an upgrade does not look like a change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from robust_rlhf.io.storage import fingerprint


@dataclass(frozen=True)
class Settings:
    """What a piece of work depends on.

    Attributes:
        facts: such as a hash of the data. A record from before we noted one cannot disagree with it.
        options: what the user can set. A record that lacks one was made with its default, which is the old behaviour.
        defaults: the options that the user has left alone. A library may change such a value without harm.
        sources: the objects that these were taken from, so that a record of another version can be checked too.
    """

    facts: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    defaults: frozenset[str] = frozenset()
    sources: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, identity: Callable[[Any], Any], things: Mapping[str, Any]) -> "Settings":
        """A fact for each of `things`, such as datasets or rewards."""
        return cls({name: identity(thing) for name, thing in things.items()}, sources=things)

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(
            {**self.facts, **other.facts},
            {**self.options, **other.options},
            self.defaults - other.options.keys() | other.defaults,
            {**self.sources, **other.sources},
        )

    def hashes(self) -> dict[str, str]:
        """Only hashes are stored, so that no text or key is."""
        return {name: fingerprint(value) for name, value in {**self.facts, **self.options}.items()}

    def changed_since(self, hashes: Mapping[str, str], defaults: list[str]) -> list[str]:
        """The names of the settings that differ from a record's."""

        def is_same(name: str, now: str) -> bool:
            if name not in hashes:
                return name not in self.options or name in self.defaults
            return hashes[name] == now or (name in self.defaults and name in defaults)

        return [name for name, now in self.hashes().items() if not is_same(name, now)]
