"""Where a prompt's several answers are, and the scores, ranks or verdicts that order them."""

import string
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import comb
from typing import Any, Literal

from robust_rlhf.data.cells import as_truth, inner_fields, is_blank, is_message, unpacked, value_at
from robust_rlhf.data.layouts import (
    LIST_ROLES,
    PLACEHOLDER,
    ROLES,
    PromptLayout,
    columns_hint,
    is_verdict_column,
    prompt_advice,
    prompt_columns,
    ranked_columns,
    text_columns,
)
from robust_rlhf.errors import DataError
from robust_rlhf.text.columns import SYNONYMS, plain_name, words

Shape = Literal["list", "columns", "rows", "sides"]
Names = tuple[str, ...]
Label = tuple[str, Names]
"""A role, such as `scores`, and its columns."""

_LABEL_ROLES = ("scores", "ranks", "order", "verdict")
_TEXTS = {*SYNONYMS["answer"], "summarie", "replie"}
_QUALITIES = ("helpfulness", "quality", "overall", "stars")
_MARKS = {"correct", "accepted", "selected", "chosen", "preferred", "best", "winner", "label", "verdict"}
_PICKS = {"best", "winner", "winning", "chosen", "preferred", "selected"}


@dataclass(frozen=True, kw_only=True)
class ListLayout(PromptLayout):
    """Columns and paths by role.

    Attributes:
        shape: the answers are in one `list`, in several `columns`, one to a row in several `rows`, or in two `sides`,
            which list the chosen and the rejected answers.
        kind: the role of `labels`. With `ranks` and no labels, the answers stand in order from the best.
        fields: for answers in columns, the other columns that go with them, by stem.
    """

    shape: Shape
    answers: Names
    kind: str = "scores"
    labels: Names = ()
    fields: Mapping[str, Names] = field(default_factory=dict)
    group: str | None = None

    @property
    def has_marks(self) -> bool:
        """Whether the labels only say which answers are good. Two that are both good, or both bad, are then no tie."""
        return self.kind == "verdict" or any(_MARKS & set(words(name.rpartition(".")[2])) for name in self.labels)

    @property
    def roles(self) -> dict[str, list[str]]:
        roles = super().roles | ({"group": [self.group]} if self.group else {})
        if self.shape == "sides":
            return roles | {"chosen": [self.answers[0]], "rejected": [self.answers[1]]}
        return roles | {"answers": list(self.answers), self.kind: list(self.labels) or ["as listed"]}


def find_list_layout(
    sample: Mapping[str, Any], columns: Mapping[str, str], as_chat: bool = False, best_first: bool = False
) -> ListLayout | None:
    """None if rows like `sample` hold no list, but at most two answers or a verdict for every two."""
    if columns.keys() & {"first", "second", "score_first", "score_second"} or columns.keys() - set(ROLES):
        return None
    if "answers" not in columns and (sides := ranked_columns(sample, columns)):
        return _Finder(sample, columns, as_chat).sides(*sides)
    finder = _Finder(sample, columns, as_chat)
    found = finder.given() if "answers" in columns else finder.found(best_first)
    if found is None and columns.keys() & set(LIST_ROLES):
        raise DataError(f"Found no answers among {list(sample)}. Name them with {finder.hint(answers=PLACEHOLDER)}.")
    return found


def is_answer_list(value: Any) -> bool:
    """Whether a cell lists several answers, where one answer may itself be a list of messages."""
    if not isinstance(value, list):
        return False
    items = [item for item in value if item is not None]
    return bool(items) and all(isinstance(x, str) or (isinstance(x, list) and all(map(is_message, x))) for x in items)


class _Finder:
    def __init__(self, sample: Mapping[str, Any], columns: Mapping[str, str], as_chat: bool) -> None:
        self.sample, self.columns, self.as_chat = sample, columns, as_chat
        self.named = {plain_name(name): name for name in sample}
        self.families = _families(sample)

    def hint(self, **roles: str) -> str:
        return columns_hint(self.columns, **roles)

    def sides(self, chosen: str, rejected: str) -> ListLayout | None:
        cells = [self.sample[chosen], self.sample[rejected]]
        prompt = self._prompt((chosen, rejected))
        # Beside a list of the user's turns, each list holds one model's replies.
        if not any(map(is_answer_list, cells)) or is_answer_list(self.sample.get(prompt["prompt"] or "")):
            return None
        return ListLayout(shape="sides", answers=(chosen, rejected), **prompt)

    def given(self) -> ListLayout:
        answers = self._resolve("answers")
        value = unpacked(value_at(self.sample, answers[0]))
        is_list = isinstance(value, list) and not (value and all(map(is_message, value)) and self._is_one_a_row())
        shape: Shape = "columns" if len(answers) > 1 else "list" if is_list else "rows"
        return self._layout(shape, answers, self._labels(shape, answers))

    def found(self, best_first: bool) -> ListLayout | None:
        for stem, answers in self.families.items():
            if _last_word(stem) in (*_TEXTS, "") and isinstance(self.sample[answers[0]], str | list):
                return self._in_columns(answers)
        fields = {**{name: unpacked(cell) for name, cell in self.sample.items()}, **dict(inner_fields(self.sample, 1))}
        lists = [name for name, value in fields.items() if _names_a_text(name) and is_answer_list(value)]
        labelled = {name: labels for name in lists if (labels := self._labels("list", (name,)))}
        if len(labelled) > 1:
            hints = " or ".join(self.hint(answers=name) for name in labelled)
            raise DataError(f"Each of {list(labelled)} may hold the answers. Choose with {hints}.")
        if labelled:
            ((name, labels),) = labelled.items()
            return self._layout("list", (name,), labels)
        single = [name for key, name in self.named.items() if key in _TEXTS and name not in lists]
        if single and (labels := self._labels("rows", (single[0],))):
            return self._layout("rows", (single[0],), labels)
        if real := [name for name in lists if not isinstance(self.sample.get(name), str) or best_first]:
            return self._layout("list", (real[0],), [("ranks", ())] if best_first else [])
        return None

    def _in_columns(self, answers: Names) -> ListLayout | None:
        labels = self._labels("columns", answers)
        if not self.columns.keys() & set(LIST_ROLES):
            verdicts = [self.sample[names[0]] for role, names in labels if role == "verdict"]
            if len(answers) == 2 and [role for role, _ in labels] not in (["ranks"], ["ambiguous"]):
                return None
            if any(isinstance(value, list) and len(value) == comb(len(answers), 2) for value in verdicts):
                return None
            if not labels and any(word.isdigit() for word in words(answers[0])):
                return None
        return self._layout("columns", answers, labels)

    def _layout(self, shape: Shape, answers: Names, labels: Sequence[Label]) -> ListLayout:
        named = {"answers": "+".join(answers)}
        if not labels:
            raise DataError(
                f"Found the answers in {named['answers']!r}, but nothing that orders them among {self._offered()}. "
                f"Pass {self.hint(**named, scores=PLACEHOLDER)}, or name `ranks`, `order` or `verdict` in place of "
                f"`scores`. If the answers are listed from the best, pass {self.hint(**named, ranks='')}."
            )
        if len(labels) > 1 or labels[0][0] == "ambiguous":
            options = [
                self.hint(**named, **{role: "+".join(names)})
                for kind, names in labels
                for role in (("ranks", "order") if kind == "ambiguous" else (kind,))
            ]
            raise DataError(
                f"It is unclear what orders the answers in {named['answers']!r}. Choose with {' or '.join(options)}."
                + " `ranks` gives each answer's place, and `order` lists the answers from the best."
                * ("ambiguous" in dict(labels))
            )
        kind, names = labels[0]
        prompt = self._prompt((*answers, *names))
        if prompt["prompt"] is None and "prompt" not in self.columns and not self._are_whole(shape, answers):
            fields = {**self.sample, **dict(inner_fields(self.sample))}
            texts = [name for name, value in fields.items() if isinstance(value, str) and name not in answers]
            advice = prompt_advice(self.columns, text_columns(fields, texts))
            raise DataError(f"Found no prompt among {list(self.sample)}. {advice}")
        group = self._resolve("group")[0] if "group" in self.columns else None
        if group and shape != "rows":
            raise DataError(f"`group` joins rows that have one answer each, and {named['answers']!r} has several.")
        if shape == "rows" and not (group or prompt["prompt"]):
            raise DataError(f"Nothing says which rows share a prompt. Pass {self.hint(**named, group=PLACEHOLDER)}.")
        fields = {stem: family for stem, family in self._beside(answers).items() if family not in (answers, names)}
        return ListLayout(shape=shape, answers=answers, kind=kind, labels=names, fields=fields, group=group, **prompt)

    def _prompt(self, taken: Iterable[str]) -> dict[str, Any]:
        given = {role: "".join(self._resolve(role)) for role in ("prompt", "context", "system") if role in self.columns}
        free = {key: name for key, name in self.named.items() if name not in (*taken, *given.values())}
        chat = self.as_chat or not isinstance(self.sample.get(free.get("prompt", "")), str)
        return prompt_columns(free, given, chat)

    def _are_whole(self, shape: Shape, answers: Names) -> bool:
        """Whether the answers may each hold the prompt too, as conversations and columns named `text` do."""
        value = unpacked(value_at(self.sample, answers[0]))
        answer = value[0] if shape == "list" and value else value
        if isinstance(answer, list):
            return bool(answer) and is_message(answer[0]) and answer[0].get("role") != "assistant"
        return "Assistant:" in str(answer) or words(answers[0]) in (("text",), ("texts",))

    def _is_one_a_row(self) -> bool:
        """A list of messages is one answer, unless its labels are a list too."""
        given = [name for role in _LABEL_ROLES if self.columns.get(role) for name in self._resolve(role)]
        return bool(given) and not isinstance(unpacked(value_at(self.sample, given[0])), list)

    def _labels(self, shape: Shape, answers: Names) -> list[Label]:
        if given := [role for role in _LABEL_ROLES if role in self.columns]:
            if len(given) > 1:
                raise DataError(f"--columns takes one of {', '.join(_LABEL_ROLES)}, and was given {given}.")
            names = self._resolve(given[0])
            if len(names) > 1 and len(names) != len(answers):
                raise DataError(f"{len(answers)} columns of answers need as many of {given[0]}, not {list(names)}.")
            return [(given[0], names)]
        if shape == "rows":
            rated = [(role, (n,)) for n, cell in self.sample.items() if (role := _role_of(n, [cell], beside_text=True))]
            return [*rated] or [("scores", (name,)) for key, name in self.named.items() if key in _QUALITIES]
        count = len(unpacked(value_at(self.sample, answers[0]))) if shape == "list" else len(answers)
        labels: list[Label] = [
            (role, family)
            for stem, family in self._beside(answers).items()
            if (role := _role_of(stem, [self.sample[name] for name in family], beside_text=True))
        ]
        parent = answers[0].rpartition(".")[0]
        for name, cell in {**self.sample, **dict(inner_fields(self.sample, 1))}.items():
            value, beside = unpacked(cell), bool(parent) and name.startswith(parent + ".")
            if isinstance(value, list) and len(value) == count and (role := _role_of(name, value, beside)):
                labels.append((role, (name,)))
            elif name in self.sample and not isinstance(value, dict) and _names_a_pick(name):
                labels.append(("verdict", (name,)))
        return labels

    def _beside(self, answers: Names) -> dict[str, Names]:
        """The families of columns that are numbered or lettered as the answers are."""
        if len(answers) < 2:
            return {}
        return {stem: family for stem, family in self.families.items() if _suffixes(family) == _suffixes(answers)}

    def _resolve(self, role: str) -> Names:
        """What the user named: a column, a path, several joined by `+`, or the stem of numbered columns."""
        given = self.columns[role]
        if given == "" and role in ("prompt", "context", "system", "ranks"):
            return ()
        if plain_name(given) in self.named:
            return (self.named[plain_name(given)],)
        if plain_name(given) in self.families and role in ("answers", "scores", "ranks"):
            return self.families[plain_name(given)]
        names = tuple(self.named.get(plain_name(name), name) for name in given.split("+"))
        for name in names:
            value = value_at(self.sample, name)
            found = value if isinstance(value, list) else [value]
            if name not in self.sample and found and found.count(None) == len(found):
                raise DataError(f"There is no column {name!r} for {role}. The columns are: {self._offered()}.")
        return names

    def _offered(self) -> list[str]:
        return [*self.sample, *(name for name, _ in inner_fields(self.sample))][:60]


def _families(names: Iterable[str]) -> dict[str, Names]:
    """Columns that differ in one number or letter, by stem: {"score": ("score_a", "score_b", "score_c")}."""
    found: dict[Names, dict[str, str]] = defaultdict(dict)
    for name in names:
        parts = words(name)
        for at, part in enumerate(parts):
            if part.isdecimal() or part in tuple(string.ascii_lowercase):
                found[(*parts[:at], "#" if part.isdecimal() else "@", *parts[at + 1 :])][part] = name
    families = {}
    for pattern, members in found.items():
        suffixes = sorted(members, key=lambda suffix: (len(suffix), suffix))
        if len(suffixes) > 1 and suffixes[0] in ("0", "1", "00", "01", "a"):
            stem = "_".join(part for part in pattern if part not in "#@")
            families[stem] = tuple(members[suffix] for suffix in suffixes)
    return families


def _suffixes(names: Names) -> list[set[str]]:
    shared = set.intersection(*(set(words(name)) for name in names))
    return [set(words(name)) - shared for name in names]


def _last_word(name: str) -> str:
    return "".join(words(name)[-1:]).removesuffix("s")


def _names_a_text(name: str) -> bool:
    # A question's reference answers are not its candidates.
    is_reference = {"correct", "incorrect", "reference", "gold"} & set(words(name))
    return not is_reference and (_last_word(name) in _TEXTS or ("." in name and _last_word(name) == "content"))


def _names_a_pick(name: str) -> bool:
    parts = words(name)
    is_pick = len(parts) == 2 and parts[0] in _PICKS and parts[1] in (*_TEXTS, "index", "idx", "id")
    return is_pick or is_verdict_column(name)


def _role_of(name: str, values: Sequence[Any], beside_text: bool) -> str | None:
    """What a field with a value for each answer says. On its own, a `ranking` may be ranks or an order."""
    word, filled = _last_word(name), [value for value in values if not is_blank(value)]
    if any(isinstance(value, list | dict) for value in filled):
        return None
    if word in SYNONYMS["score"]:
        return "scores"
    if word == "rank" or (word == "ranking" and beside_text):
        return "ranks"
    if word in ("ranking", "order") and not beside_text:
        return "ambiguous"
    if word not in _MARKS or not filled:
        return None
    try:
        list(map(as_truth, filled))
    except DataError:
        return None
    # A `label` of 1 may be the good answer or the first place, and `true` has one reading.
    is_clear = word not in ("label", "verdict") or not any(str(value).strip()[:1].isdigit() for value in filled)
    return "scores" if is_clear else None
