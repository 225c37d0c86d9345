"""The settings that finished work rests on, recorded by name so that an upgrade does not look like a change."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from robust_rlhf.storage import fingerprint

ALL_SETTINGS = "set of settings"
# A record that has one of these does not name each option, so the lack of one says nothing.
_SUMMARIES = {ALL_SETTINGS, "set of policy flags", "model"}


@dataclass(frozen=True)
class Settings:
    """What a piece of work depends on.

    Attributes:
        facts: such as a hash of the data. A record from before we noted one cannot disagree with it.
        options: what the user can set. A record that lacks one was made with its default, which is the old behaviour.
        defaults: the options that the user has left alone. A library may change such a value without harm.
        earlier: by name, the values that earlier releases may have noted for the same work. See `migrations`.
    """

    facts: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    defaults: frozenset[str] = frozenset()
    earlier: Mapping[str, Callable[[], Iterable[Any]]] = field(default_factory=dict)

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(
            {**self.facts, **other.facts},
            {**self.options, **other.options},
            self.defaults - other.options.keys() | other.defaults,
            {**self.earlier, **other.earlier},
        )

    def hashes(self) -> dict[str, str]:
        """Only hashes are stored, so that no text or key is."""
        return {name: fingerprint(value) for name, value in {**self.facts, **self.options}.items()}

    def changed_since(self, hashes: Mapping[str, str], defaults: list[str]) -> list[str]:
        """The names of the settings that differ from a record's."""
        now = self.hashes()

        def is_same(name: str) -> bool:
            if name not in hashes:
                return name not in self.options or name in self.defaults or not _SUMMARIES.isdisjoint(hashes)
            if hashes[name] == now.get(name) or (name in self.defaults and name in defaults):
                return True
            return hashes[name] in map(fingerprint, self.earlier.get(name, list)())

        return [name for name in {**now, **self.earlier} if not is_same(name)]

    def key(self) -> str:
        """One hash, for naming a folder. An option that is added later does not change it."""
        return fingerprint(self.facts, {name: self.options[name] for name in self.options.keys() - self.defaults})
