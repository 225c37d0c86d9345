"""Which columns hold the prompt, the answers and the verdict, and the flags to suggest where that is unclear."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from robust_rlhf.data.cells import inner_fields, is_blank
from robust_rlhf.errors import AlreadyTokenizedError, DataError
from robust_rlhf.text.columns import SYNONYMS, find_column, plain_name, sided_columns, words

PLACEHOLDER = "NAME"


def columns_hint(given: Mapping[str, str], **roles: str) -> str:
    """Names are written in their plain form, which finds the same column and needs no quotes."""
    names = {role: name if name == PLACEHOLDER else _plain_path(name) for role, name in {**given, **roles}.items()}
    return _flag("columns", names)


def verdicts_hint(meanings: Mapping[Any, str]) -> str:
    return _flag("verdicts", meanings)


def _plain_path(name: str) -> str:
    """The marks that lead into a cell, or join several columns, stay."""
    return re.sub(r"[^.+*|]+", lambda step: step[0] if step[0].lstrip("-").isdigit() else plain_name(step[0]), name)


def _flag(name: str, items: Mapping[Any, str]) -> str:
    return f"`--{name} {' '.join(shlex.quote(f'{key}={value}') for key, value in items.items())}`"


PROMPT_ROLES = ("prompt", "context", "system")
LIST_ROLES = ("answers", "scores", "ranks", "order", "group")
_PAIR_ROLES = ("chosen", "rejected", "first", "second", "verdict", "score_first", "score_second")
ROLES = (*PROMPT_ROLES, *_PAIR_ROLES, *LIST_ROLES, "strength")

_ANSWERS, _VERDICTS, _SCORES = SYNONYMS["answer"], SYNONYMS["verdict"], SYNONYMS["score"]
_RANKED = [
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
    *((f"chosen_{stem}", f"rejected_{stem}") for stem in ("messages", *_ANSWERS)),
    *((f"{stem}_chosen", f"{stem}_rejected") for stem in _ANSWERS),
]
_VOTERS = ("annotator", "vote", "rater", "judge", "label")
_WINNING = {"winner", "wins", "win", "won", "preferred", "better"}
_OWN = ("pair_id", "tie", "margin")


@dataclass(frozen=True, kw_only=True)
class PromptLayout:
    """The columns that make up a prompt. With no `prompt`, each answer holds the whole conversation."""

    prompt: str | None = None
    context: str | None = None
    system: str | None = None

    @property
    def roles(self) -> dict[str, list[str]]:
        """The columns that have a role, for the user to see."""
        return {role: [name] for role in ("system", "prompt", "context") if (name := getattr(self, role))}


@dataclass(frozen=True, kw_only=True)
class Layout(PromptLayout):
    """Column names by role. With no verdict, one-hot or score columns, the first answer is the chosen one.

    `sides` are the two columns that `chosen` and `rejected` were copied from, if the rows still have them.
    `meanings` are those of a known dataset's verdicts.
    """

    answers: tuple[str, ...]
    verdicts: tuple[str, ...] = ()
    one_hot: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    sides: tuple[str, ...] = ()
    meanings: Mapping[Any, str] = field(default_factory=dict)

    @property
    def has_verdict(self) -> bool:
        return bool(self.verdicts or self.one_hot or self.scores)

    @property
    def roles(self) -> dict[str, list[str]]:
        names = ("first", "second") if self.has_verdict else ("chosen", "rejected")
        answers = {name: [column] for name, column in zip(names, self.answers, strict=False)}
        roles = super().roles | (answers if len(self.answers) == 2 else {"answers": list(self.answers)})
        return roles | ({"verdict": [*self.verdicts, *self.one_hot, *self.scores]} if self.has_verdict else {})

    @property
    def consumed(self) -> set[str | None]:
        return {self.prompt, self.context, self.system, *self.answers, *self.verdicts, *self.one_hot}


def is_known_column(name: str) -> bool:
    parts = words(name)
    known = {*SYNONYMS["prompt"], *_ANSWERS, *_VERDICTS, *_SCORES, *_OWN, "rejected"}
    return 0 < len(parts) <= 3 and bool({plain_name(name), parts[0]} & known)


def is_verdict_column(name: str) -> bool:
    return plain_name(name) in _VERDICTS


def has_sided_verdict(names: Iterable[str]) -> bool:
    """Whether there is a score for each side, or a mark for the one that won."""
    return any(stem in _SCORES or _WINNING & set(words(stem)) for stem in sided_columns(names))


def find_layout(sample: Mapping[str, Any], columns: Mapping[str, str], as_chat: bool = False) -> Layout:
    """Recognise the layout of rows like `sample`. `columns` maps roles to column names, and wins."""
    named = {plain_name(name): name for name in sample}
    given = resolve_columns(columns, named)
    free = {key: name for key, name in named.items() if name not in given.values()}

    ranked = _both(given, "chosen", "rejected")
    answers = _both(given, "first", "second")
    has_verdict = given.keys() & {"verdict", "score_first"} or ("response_j" in free and free.keys() & set(_VERDICTS))
    if not ranked and not answers:
        ranked = next(((free[a], free[b]) for a, b in _RANKED if a in free and b in free), ())
        answers = _unranked_answers({key: name for key, name in free.items() if name not in ranked})
        if ranked and answers and not has_verdict and _names_the_winner(sample, given, ranked, answers):
            ranked = ()
    if ranked and has_verdict:
        ranked, answers = (), answers or ranked
    if not ranked and not answers:
        raise _refusal(sample, given, free)
    asked = prompt_columns(free, given, as_chat or not isinstance(sample.get(free.get("prompt", "")), str))
    cell = sample.get(asked["prompt"] or "")
    if isinstance(cell, dict) and not {"messages", "role", "from"} & set(map(str.casefold, cell)):
        inner = dict(inner_fields({asked["prompt"]: cell}))
        advice = prompt_advice(given, text_columns(inner, inner))
        raise DataError(f"{asked['prompt']!r} holds an object, and the prompt is one of its fields. {advice}")
    if ranked:
        sides = _unranked_answers({key: name for key, name in free.items() if name not in ranked})
        return Layout(answers=ranked, sides=sides if len(sides) == 2 else (), **asked)
    answer = sample[answers[0]]
    whole = not isinstance(answer, str) or "Assistant:" in answer or words(answers[0])[0] in ("conversation", "text")
    if asked["prompt"] is None and "prompt" not in given and not whole:
        texts = [name for name in free.values() if name not in answers and not is_verdict_column(name)]
        raise DataError(f"Found no prompt among {list(sample)}. {prompt_advice(given, text_columns(sample, texts))}")
    return Layout(answers=answers, **asked, **_verdict_columns(free, given))


def ranked_columns(sample: Mapping[str, Any], columns: Mapping[str, str]) -> tuple[str, ...]:
    """The columns of the chosen and the rejected answer, if the user named them or they have usual names."""
    named = {plain_name(name): name for name in sample}
    given = [(plain_name(columns["chosen"]), plain_name(columns.get("rejected")))] if "chosen" in columns else _RANKED
    return next(((named[a], named[b]) for a, b in given if a in named and b in named), ())


def prompt_columns(free: Mapping[str, str], given: Mapping[str, str], chat: bool) -> dict[str, Any]:
    """The columns that make up the prompt. `free` maps plain names to the columns that have no role yet."""
    prompt = given.get("prompt", find_column(free.values(), "prompt")) or None
    # TRL's own `prompt` may be whole as it stands, so the user is asked. Other layouts keep parts in further columns.
    is_part = {
        "context": plain_name(prompt) in ("instruction", "question", "query"),
        "system": chat or plain_name(prompt) != "prompt",
    }
    found = {
        role: given.get(role, find_column(free.values(), role) if is_part[role] else None) or None for role in is_part
    }
    return {"prompt": prompt} | found


def prompt_advice(given: Mapping[str, str], candidates: Sequence[str]) -> str:
    hints = " or ".join(columns_hint(given, prompt=name) for name in candidates[:5] or [PLACEHOLDER])
    return f"Name it with {hints}. If there is no prompt column, say so with {columns_hint(given, prompt='')}."


def resolve_columns(columns: Mapping[str, str], named: Mapping[str, str]) -> dict[str, str]:
    """The user's `columns` as the rows spell them. An empty name says that no column has the role."""
    for role, name in columns.items():
        if role not in ROLES:
            raise DataError(f"--columns has no role {role!r}. The roles are: {', '.join(ROLES)}.")
        if plain_name(name) not in named and (name != "" or role not in ("prompt", "context", "system")):
            raise DataError(f"There is no column {name!r} for {role}. The columns are: {list(named.values())}.")
    return {role: "" if name == "" else named[plain_name(name)] for role, name in columns.items()}


def _names_the_winner(
    sample: Mapping[str, Any], given: Mapping[str, str], ranked: tuple[str, ...], answers: tuple[str, ...]
) -> bool:
    """Beside two other answers, `chosen` holds either a copy of one of them or just its name."""
    chosen, texts = sample[ranked[0]], [sample[name] for name in answers]
    if chosen in texts or isinstance(chosen, list | dict):
        return False
    sided = sided_columns(name for name in sample if "chosen" not in words(name))
    if len(str(chosen)) < 20 or any(chosen == sample[name] for two in sided.values() for name in two):
        return True
    if str(chosen).lstrip().startswith("[") or any(not is_blank(t) and str(t).strip() in str(chosen) for t in texts):
        return False
    as_verdict = columns_hint(given, first=answers[0], second=answers[1], verdict=ranked[0])
    raise DataError(
        f"{ranked[0]!r} may hold the better answer, or say which of {answers[0]!r} and {answers[1]!r} won. If it is "
        f"the answer, pass {columns_hint(given, chosen=ranked[0], rejected=ranked[1])}. "
        f"If it is a verdict, pass {as_verdict}."
    )


def _both(given: Mapping[str, str], first: str, second: str) -> tuple[str, ...]:
    found = tuple(given[role] for role in (first, second) if role in given)
    if len(found) == 1:
        raise DataError(f"--columns needs both {first} and {second}, or neither.")
    return found


def _numbered(free: Mapping[str, str], stem: str) -> tuple[str, ...]:
    return tuple(free[f"{stem}_{number}"] for number in range(100) if f"{stem}_{number}" in free)


def _unranked_answers(free: Mapping[str, str]) -> tuple[str, ...]:
    sided = sided_columns(free.values())
    for stem in (*_ANSWERS, "model_response", "model_output", "human_ref", ""):
        if len(found := sided.get(stem) or _numbered(free, stem)) >= 2:
            return found
    return ()


def _verdict_columns(free: Mapping[str, str], given: Mapping[str, str]) -> dict[str, Any]:
    if "verdict" in given:
        return {"verdicts": (given["verdict"],)}
    if scores := _both(given, "score_first", "score_second"):
        return {"scores": scores}
    sided = sided_columns(free.values())
    ties = [name for name in free.values() if "tie" in words(name)]
    scores_by_stem = {stem: pair for stem, pair in sided.items() if stem in _SCORES or stem.endswith("_score")}
    voters = [votes for stem in _VOTERS if (votes := _numbered(free, stem))]
    candidates: list[tuple[str, Sequence[tuple[str, ...]]]] = [
        ("verdicts", [(free[key],) for key in _VERDICTS if key in free]),
        ("one_hot", [(*pair, *ties) for stem, pair in sided.items() if _WINNING & set(words(stem))]),
        ("verdicts", voters),
        ("scores", [sided[stem] for stem in _SCORES if stem in sided] or list(scores_by_stem.values())),
    ]
    for kind, found in candidates:
        # `vote_1` and `vote_2` may be two people's votes, or the counts for two answers.
        if len(found) > 1 or (found is voters and found == [sided.get("vote")]):
            names = [name for group in found for name in group]
            twos = [group[:2] for group in found if group[:2] in sided_columns(group).values()]
            hints = [columns_hint(given, score_first=first, score_second=second) for first, second in twos]
            hints += [columns_hint(given, verdict=name) for name in names if kind == "verdicts"]
            raise DataError(
                f"It is unclear how to read a verdict from {names}. Choose with "
                f"{' or '.join(hints) or columns_hint(given, verdict=PLACEHOLDER)}."
            )
        if found:
            return {kind: found[0]}
    by_scores = columns_hint(given, score_first=PLACEHOLDER, score_second=PLACEHOLDER)
    raise DataError(
        f"Found two answers but no verdict among {list(free.values())}. "
        f"Name it with {columns_hint(given, verdict=PLACEHOLDER)}, or two scores with {by_scores}."
    )


def text_columns(sample: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of `names` that hold text or messages, the longest first."""
    texts = [name for name in names if isinstance(sample[name], str | list)]
    texts = [name for name in texts if any(map(str.isalpha, str(sample[name])))]
    return sorted(texts, key=lambda name: -len(str(sample[name])))


def _refusal(sample: Mapping[str, Any], given: Mapping[str, str], free: Mapping[str, str]) -> DataError:
    if free.keys() & {"chosen_ids", "chosen_input_ids"}:
        return AlreadyTokenizedError("These rows hold token ids and no text. Pass them straight to the trainer.")
    if "message_tree_id" in free or any(isinstance(v, dict) and "replies" in v for v in sample.values()):
        return DataError("These rows are message trees, not pairs. Export two ranked replies to each prompt.")
    prompt = prompt_columns(free, given, chat=False)["prompt"] or PLACEHOLDER
    sided = {pair[0]: pair for stem, pair in sided_columns(free.values()).items() if "model" not in words(stem)}
    first, second = next((sided[name] for name in text_columns(sample, sided)), (PLACEHOLDER, PLACEHOLDER))
    roles, verdicts = {**given, "prompt": prompt}, list(filter(is_verdict_column, free.values()))
    verdict = given.get("verdict") or (verdicts[0] if len(verdicts) == 1 else PLACEHOLDER)
    fix = columns_hint(roles, first=first, second=second, verdict=verdict)
    if "chosen" in words(first):
        fix = columns_hint(roles, chosen=first, rejected=second)
    elif verdict == PLACEHOLDER:
        # Offered beside a verdict, this reading would reverse every pair that the second answer won.
        ranked = columns_hint(roles, chosen=PLACEHOLDER, rejected=PLACEHOLDER)
        fix += f", or, only if one column always holds the better answer, {ranked}"
    if first == PLACEHOLDER and free.keys() & {"messages", "conversations", *_ANSWERS}:
        return DataError(
            f"These rows are unpaired (one answer each, as for KTO or SFT): the columns are {list(sample)}. "
            f"Each row needs two answers to one prompt. If it has them, pass {fix}. If rows share a prompt and have "
            f"scores, pass {columns_hint(roles, answers=PLACEHOLDER, scores=PLACEHOLDER)}."
        )
    if lists := [name for name, value in {**sample, **dict(inner_fields(sample))}.items() if isinstance(value, list)]:
        fix += f". For answers in a list, such as {lists[:6]}, pass "
        fix += columns_hint(roles, answers=PLACEHOLDER, scores=PLACEHOLDER)
    return DataError(f"Found no pair of answers among the columns {list(sample)}. To use them, pass {fix}.")
