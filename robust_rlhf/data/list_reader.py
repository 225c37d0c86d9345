"""A prompt's several answers become pairs, by their scores, ranks, order or winner."""

import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from robust_rlhf.data.cells import Numbers, as_truth, is_blank, unpacked, value_at
from robust_rlhf.data.files import Row
from robust_rlhf.data.layouts import PLACEHOLDER, columns_hint, verdicts_hint
from robust_rlhf.data.list_layouts import ListLayout, is_answer_list
from robust_rlhf.data.prompts import explicit_texts, shared_opening
from robust_rlhf.data.readers import PairReader, PromptDoubts, ReadOptions, Rows, Values, matches
from robust_rlhf.data.verdict_reader import verdict_key
from robust_rlhf.errors import DataError
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.text.columns import plain_name, words

_FILLER = {"model", "response", "answer", "output", "completion", "option", "candidate"}


class LabelReader:
    """`meanings` is the user's `--verdicts`, in which `0=first` or `1=first` says where an index starts."""

    def __init__(self, layout: ListLayout, meanings: Mapping[Any, str]) -> None:
        self._layout, self._numbers = layout, Numbers()
        self._meanings = {verdict_key(value): str(meaning).partition(":")[0] for value, meaning in meanings.items()}
        self._starts = {start for start in (0, 1) if self._meanings.get(start) == "first"}
        self._is_told, self._has_indices = bool(self._starts), False

    def survey(self, verdict: Any, count: int) -> None:
        """Sees every row's verdict before any is read. A 0 shows an index to start at 0, and `count` at 1."""
        if isinstance(index := verdict_key(verdict), float) and self._meanings.get(index) != "tie":
            self._has_indices = True
            if not self._is_told and index in (0, count):
                self._starts.add(int(index > 0))

    def settle(self) -> None:
        numbers = [word for word in words(self._layout.answers[0]) if word.isdecimal()]
        if not self._starts and self._layout.shape == "columns" and numbers:
            self._starts = {int(numbers[-1])}
        if self._has_indices and len(self._starts) != 1:
            raise DataError(
                f"The verdict {self._layout.labels[0]!r} is ambiguous: it may count the answers from 0 or from 1. "
                f"Pass {verdicts_hint({0: 'first'})} or {verdicts_hint({1: 'first'})}. If a number stands for a tie, "
                "add that too, as in `0=tie`."
            )

    def utilities(self, label: Any, texts: Sequence[Any]) -> list[float | None]:
        """More is better, and None is an answer that was not rated."""
        kind, label = self._layout.kind, unpacked(label)
        if not self._layout.labels:
            return [-float(at) for at in range(len(texts))]
        if kind == "order":
            return self._by_order(label, texts)
        if kind == "verdict" and not isinstance(label, list):
            winner = self._winner(label, texts)
            return [float(at == winner) for at in range(len(texts))]
        name, count, sign = self._layout.labels[0], len(texts), -1 if kind == "ranks" else 1
        if not isinstance(label, list) or len(label) != count:
            found = len(label) if isinstance(label, list) else repr(label)
            raise DataError(f"{count} answers need {count} values in {name!r}, and it has {found}")
        return [None if (number := self._number(value, name)) is None else sign * number for value in label]

    def is_tie(self, verdict: Any) -> bool:
        if self._layout.kind != "verdict" or isinstance(verdict, list):
            return False
        return self._meanings.get(verdict_key(verdict)) == "tie" or verdict_key(verdict) in ("tie", "draw", "equal")

    def _number(self, value: Any, name: str) -> float | None:
        with suppress(DataError):
            if not is_blank(value):
                return float(as_truth(value))
        return self._numbers.read(value, name)

    def _winner(self, verdict: Any, texts: Sequence[Any]) -> int | None:
        if is_blank(verdict):
            raise DataError(f"the verdict {self._layout.labels[0]!r} is missing")
        return None if self.is_tie(verdict) else self._position(verdict, texts, min(self._starts, default=0))

    def _by_order(self, order: Any, texts: Sequence[Any]) -> list[float | None]:
        items = [item.strip() for item in order.replace(">", ",").split(",")] if isinstance(order, str) else order or []
        start = 0 if 0 in map(verdict_key, items) else 1
        positions = [self._position(item, texts, start) for item in items]
        if sorted(positions) != list(range(len(texts))):
            raise DataError(f"the order {order!r} must name each of the {len(texts)} answers once")
        return [-float(positions.index(at)) for at in range(len(texts))]

    def _position(self, value: Any, texts: Sequence[Any], start: int) -> int:
        """Of the answer that `value` names: by its index, its text, its column or its letter."""
        key, columns = verdict_key(value), self._layout.answers if self._layout.shape == "columns" else ()
        if isinstance(key, float):
            found = [at for at in range(len(texts)) if at + start == key]
        else:
            found = [at for at, text in enumerate(texts) if text == value][:1]
            names = [set(words(name)) for name in columns] or [{letter} for letter in string.ascii_lowercase]
            rest = set(words(value)) - _FILLER
            found = found or [at for at, name in enumerate(names[: len(texts)]) if rest and rest <= name]
        if len(found) != 1:
            raise DataError(f"{value!r} in {self._layout.labels[0]!r} names none of the {len(texts)} answers")
        return found[0]


# A row's own column of one of these names describes the whole list, and cannot pass for a pair's.
_OURS = {"prompt", "chosen", "rejected", "pair_id", "tie", "margin", "human_margin", "list_id"}


@dataclass(frozen=True)
class _Answer:
    position: int
    text: Any
    utility: float
    fields: Values


class ListReader(PairReader):
    layout: ListLayout

    def __init__(self, layout: ListLayout, names: Sequence[str], rows: Rows, options: ReadOptions) -> None:
        super().__init__(options)
        self.layout, self._given, self._pairing = layout, options.columns, options.pairing
        self._labels, self.doubts = LabelReader(layout, options.verdicts), PromptDoubts(options.columns)
        taken = {*layout.answers, *layout.labels, layout.prompt, layout.context, layout.system}
        taken |= {name for family in layout.fields.values() for name in family}
        self._parent = layout.answers[0].rpartition(".")[0] if layout.shape == "list" else ""
        kept = [name for name in names if name not in taken and plain_name(name) != plain_name(self._parent or "/")]
        self._weight = next((name for name in kept if plain_name(name) == "pair_weight"), None)
        self.kept = [name for name in kept if name != self._weight]
        self._sizes: Counter[str] = Counter()
        self._pair_counts: Counter[int] = Counter()
        self._varying: set[str] = set()
        self._has_marks = layout.has_marks
        self._parallel = self._survey(rows)

    def groups(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """A prompt's rows are held only until the last of them has come."""
        waiting: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if row.problem or self.layout.shape != "rows":
                yield [row]
                continue
            waiting[key := self._key(row.values)].append(row)
            if len(waiting[key]) == self._sizes[key]:
                yield waiting.pop(key)

    def pairs(self, rows: Sequence[Values]) -> list[dict[str, Any]]:
        row, left_out = rows[0], Counter[str]()
        answers, has_ties = self._answers(rows, left_out)
        chosen = [
            sorted((answers[one], answers[other]), key=lambda answer: -answer.utility)
            for one, other in matches([answer.utility for answer in answers], self._pairing)
            if has_ties or answers[one].utility != answers[other].utility
        ]
        self._count_unused(answers, chosen, left_out)
        counted = sum(self.options.ties or better.utility != worse.utility for better, worse in chosen)
        shared = {_free(name): row.get(name) for name in self._shared()}
        weight = self.numbers.weight(row.get(self._weight or ""))
        shared |= {"list_id": self._pair_counts.total(), "pair_weight": weight / max(1, counted)}
        opening = "" if self.layout.prompt else shared_opening([answer.text for answer in answers])
        pairs: list[dict[str, Any]] = [self._pair(row, better, worse, opening) | shared for better, worse in chosen]
        if pairs:
            self.doubts.see({name: row.get(name) for name in self.kept}, pairs[0]["prompt"])
        self._pair_counts[counted] += 1
        self.left_out += left_out
        return pairs

    @property
    def mean_pairs(self) -> float:
        """For each prompt so far. Times this, weights that add up to 1 for a prompt have a mean of 1 for a pair."""
        prompts = sum(times for count, times in self._pair_counts.items() if count)
        return sum(count * times for count, times in self._pair_counts.items()) / max(1, prompts)

    def finish(self, pairs: Dataset) -> Dataset:
        """Keep the weights only if they differ, and only one copy of what a prompt's rows share."""
        weights = pairs.with_format("arrow")["pair_weight"][:].to_numpy() * self.mean_pairs
        pairs = pairs.remove_columns("pair_weight")
        if self._weight or len(self._pair_counts.keys() - {0}) > 1:
            pairs = pairs.add_column("pair_weight", weights)
        same = [name for name in self.kept if self.layout.shape == "rows" and name not in self._varying]
        pairs = pairs.remove_columns([f"{name}_rejected" for name in same])
        return pairs.rename_columns({f"{name}_chosen": _free(name) for name in same})

    def _survey(self, rows: Rows) -> list[str]:
        """Returns the columns that have an item for each answer in every row."""
        layout, parallel = self.layout, list(self.kept)
        for row in rows():
            if layout.shape == "rows":
                self._sizes[self._key(row)] += 1
                continue
            count = len(self._cells(row, layout.answers)) if layout.shape != "sides" else -1
            parallel = [n for n in parallel if not count or _has_one_each(row.get(n), count)]
            if layout.kind == "verdict":
                self._labels.survey(value_at(row, layout.labels[0]), count)
        self._labels.settle()
        alone = sum(size == 1 for size in self._sizes.values())
        if alone > self._sizes.total() / 2 and (alone == len(self._sizes) or "answers" not in self._given):
            by_key = columns_hint(self._given, answers=layout.answers[0], group=PLACEHOLDER)
            anyway = columns_hint(self._given, answers=layout.answers[0])
            raise DataError(
                f"These rows are unpaired (one answer each, as for KTO or SFT): {alone:,} of {self._sizes.total():,} "
                f"share their {layout.group or 'prompt'} with no other. If a column joins them, pass {by_key}."
                + f" To read the others, pass {anyway}."
                * (alone < len(self._sizes))
            )
        return [] if layout.shape == "rows" else [name for name in parallel if name != "tools"]

    def _key(self, row: Values) -> str:
        layout = self.layout
        return fingerprint(str(row.get(layout.group))) if layout.group else self._prompt_key(row)

    def _prompt_key(self, row: Values) -> str:
        layout = self.layout
        return fingerprint([row.get(name or "") for name in (layout.prompt, layout.context, layout.system, "history")])

    def _shared(self) -> list[str]:
        return [] if self.layout.shape == "rows" else [name for name in self.kept if name not in self._parallel]

    def _cells(self, row: Values, names: Sequence[str]) -> list[Any]:
        """One value for each answer, from a column each or from one list."""
        if len(names) > 1:
            return [value_at(row, name) for name in names]
        value = unpacked(value_at(row, names[0]))
        return value if isinstance(value, list) else [] if is_blank(value) else [value]

    def _answers(self, rows: Sequence[Values], left_out: Counter[str]) -> tuple[list[_Answer], bool]:
        """The answers that have a text and a utility, and whether equal utilities are a tie or only say nothing."""
        layout, row = self.layout, rows[0]
        if layout.shape == "sides":
            return self._sides(row, left_out), False

        def each(names: Sequence[str]) -> list[Any]:
            return [value_at(one, names[0]) for one in rows] if layout.shape == "rows" else self._cells(row, names)

        texts, is_single = each(layout.answers), layout.shape != "rows" and len(layout.labels) == 1
        if not texts:
            left_out["prompts with no answer"] += 1
            return [], False
        label = value_at(row, layout.labels[0]) if is_single else each(layout.labels) if layout.labels else None
        utilities = self._labels.utilities(label, texts)
        fields, answers = self._fields(rows, len(texts)), []
        for at, (text, utility) in enumerate(zip(texts, utilities, strict=True)):
            # An empty cell with no score of its own is a column that this prompt does not need.
            if layout.shape == "columns" and is_blank(text) and (utility is None or (is_single and not utility)):
                continue
            if text is None or utility is None:
                left_out[f"answers with no {'text' if text is None else layout.kind.removesuffix('s')}"] += 1
            else:
                answers.append(_Answer(at, text, utility, fields[at] | self._rating(utility)))
        return answers, self._labels.is_tie(label) if self._has_marks else True

    def _sides(self, row: Values, left_out: Counter[str]) -> list[_Answer]:
        answers = []
        for name, utility in zip(self.layout.answers, (1.0, 0.0), strict=True):
            cell = row.get(name)
            if cell is None:
                raise DataError(f"{name!r} is missing")
            texts = cell if is_answer_list(cell) or cell == [] else [cell]
            left_out["answers with no text"] += texts.count(None)
            answers += [_Answer(at, text, utility, {}) for at, text in enumerate(texts) if text is not None]
        return answers

    def _fields(self, rows: Sequence[Values], count: int) -> list[dict[str, Any]]:
        """What else is known of each answer, such as who wrote it."""
        layout, row = self.layout, rows[0]
        if layout.shape == "rows":
            if layout.group and len(set(map(self._prompt_key, rows))) > 1:
                raise DataError(f"the rows with the {layout.group} {row.get(layout.group)!r} have different prompts")
            self._varying |= {name for name in self.kept if any(one.get(name) != row.get(name) for one in rows)}
            return [{name: one.get(name) for name in self.kept} for one in rows]
        columns = {plain_name(name).removesuffix("s"): unpacked(row.get(name)) for name in self._parallel}
        columns |= {stem: [row.get(name) for name in family] for stem, family in layout.fields.items()}
        records = unpacked(value_at(row, self._parent)) if self._parent else []
        if isinstance(records, list):
            keys = dict.fromkeys(key for record in records if isinstance(record, dict) for key in record)
            records = {key: [(record or {}).get(key) for record in records] for key in keys}
        used = {plain_name(path.rpartition(".")[2]) for path in (*layout.answers, *layout.labels)}
        columns |= {k: v for k, v in records.items() if plain_name(k) not in used and _has_one_each(v, count)}
        return [{name: values[at] for name, values in columns.items()} for at in range(count)]

    def _rating(self, utility: float) -> dict[str, float]:
        if not self.layout.labels or self.layout.kind not in ("scores", "ranks"):
            return {}
        return {"score": utility} if self.layout.kind == "scores" else {"rank": -utility}

    def _count_unused(self, answers: list[_Answer], chosen: list[list[_Answer]], left_out: Counter[str]) -> None:
        unused = len(answers) - len({id(answer) for two in chosen for answer in two})
        if len(answers) == 1:
            left_out["answers with no other to compare with"] += 1
        elif not chosen:
            left_out["answers that all have their prompt's one verdict"] += unused
        else:
            left_out[f"answers that {self._pairing} does not use"] += unused

    def _pair(self, row: Values, better: _Answer, worse: _Answer, opening: str) -> dict[str, Any]:
        names = [f"the better answer, number {better.position + 1}", f"the other answer, number {worse.position + 1}"]
        if opening:
            texts: Any = opening, better.text[len(opening) :], worse.text[len(opening) :]
        else:
            texts = explicit_texts({**row, names[0]: better.text, names[1]: worse.text}, self.layout, *names)
        pair: dict[str, Any] = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
        lead = better.utility - worse.utility
        pair |= {"pair_id": None, "tie": lead == 0, "human_margin": lead}
        pair |= {"position_chosen": better.position, "position_rejected": worse.position}
        for name in better.fields:
            pair |= {f"{name}_chosen": better.fields[name], f"{name}_rejected": worse.fields[name]}
        return pair


def _free(name: str) -> str:
    return f"row_{name}" if plain_name(name) in _OURS else name


def _has_one_each(cell: Any, count: int) -> bool:
    value = unpacked(cell)
    is_flat = isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)
    return is_flat and len(value) == count
