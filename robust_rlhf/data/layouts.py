"""Which columns hold the prompt, the answers and the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robust_rlhf.columns import plain_name, sided_columns, words
from robust_rlhf.errors import AlreadyTokenizedError, DataError

ROLES = (
    "prompt",
    "context",
    "system",
    "chosen",
    "rejected",
    "first",
    "second",
    "verdict",
    "score_first",
    "score_second",
)

_PROMPTS = "prompt instruction question query conversations conversation messages input context history problem".split()
_ANSWERS = "response answer output completion prediction conversation text summary reply solution option".split()
_RANKED = [
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
    *((f"chosen_{stem}", f"rejected_{stem}") for stem in ("messages", *_ANSWERS)),
    *((f"{stem}_chosen", f"{stem}_rejected") for stem in _ANSWERS),
]
_VERDICTS = "preference winner label verdict choice preferred chosen better best labels overall_preference".split()
_VERDICTS += "human_preference better_response_id judgment judgement vote votes".split()
_SCORES = ("score", "rating", "reward", "grade", "overall_score")
_VOTERS = ("annotator", "vote", "rater", "judge", "label")
_WINNING = {"winner", "wins", "win", "won", "preferred", "better"}
_OWN = ("pair_id", "tie", "margin")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Column names by role. With no verdict, one-hot or score columns, the first answer is the chosen one."""

    answers: tuple[str, ...]
    prompt: str | None = None
    context: str | None = None
    system: str | None = None
    verdicts: tuple[str, ...] = ()
    one_hot: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()

    @property
    def consumed(self) -> set[str | None]:
        return {self.prompt, self.context, self.system, *self.answers, *self.verdicts, *self.one_hot}


def is_known_column(name: str) -> bool:
    parts = words(name)
    known = {*_PROMPTS, *_ANSWERS, *_VERDICTS, *_SCORES, *_OWN, "rejected"}
    return 0 < len(parts) <= 3 and bool({plain_name(name), parts[0]} & known)


def find_layout(sample: Mapping[str, Any], columns: Mapping[str, str], as_chat: bool = False) -> Layout:
    """Recognise the layout of rows like `sample`. `columns` maps roles to column names, and wins."""
    named = {plain_name(name): name for name in sample}
    given = _resolve(columns, named)
    free = {key: name for key, name in named.items() if name not in given.values()}

    ranked = _both(given, "chosen", "rejected")
    answers = _both(given, "first", "second")
    if not ranked and not answers:
        ranked = next(((free[a], free[b]) for a, b in _RANKED if a in free and b in free), ())
        answers = _unranked_answers(free)
        # Beside two other answers, `chosen` holds either a copy of one of them or just its name.
        if (
            ranked
            and answers
            and len(str(sample[ranked[0]])) < 20
            and sample[ranked[0]] not in map(sample.get, answers)
        ):
            ranked = ()
    has_verdict = given.keys() & {"verdict", "score_first"} or ("response_j" in free and free.keys() & set(_VERDICTS))
    if ranked and has_verdict:
        ranked, answers = (), answers or ranked
    if not ranked and not answers:
        raise _refusal(sample, named)
    asked = prompt_columns(free, given, as_chat or not isinstance(sample.get(free.get("prompt", "")), str))
    if ranked:
        return Layout(answers=ranked, **asked)
    answer = sample[answers[0]]
    whole = not isinstance(answer, str) or "Assistant:" in answer or words(answers[0])[0] in ("conversation", "text")
    if asked["prompt"] is None and not whole:
        raise DataError(f"Found no prompt among {list(sample)}. Name it with --columns prompt=NAME.")
    return Layout(answers=answers, **asked, **_verdict_columns(free, given))


def prompt_columns(free: Mapping[str, str], given: Mapping[str, str], chat: bool) -> dict[str, Any]:
    """The columns that make up the prompt. `free` maps plain names to the columns that have no role yet."""

    def first_of(role: str, candidates: Sequence[str]) -> str | None:
        return given.get(role) or next((free[key] for key in candidates if key in free), None)

    prompt = first_of("prompt", _PROMPTS)
    # TRL's own plain `prompt` is whole as it stands. Other layouts keep parts of it in further columns.
    context = first_of(
        "context", ["input", "context"] if plain_name(prompt) in ("instruction", "question", "query") else []
    )
    system = first_of("system", ["system", "system_prompt"] if chat or plain_name(prompt) != "prompt" else [])
    return {"prompt": prompt, "context": context, "system": system}


def _resolve(columns: Mapping[str, str], named: Mapping[str, str]) -> dict[str, str]:
    for role, name in columns.items():
        if role not in ROLES:
            raise DataError(f"--columns has no role {role!r}. The roles are: {', '.join(ROLES)}.")
        if plain_name(name) not in named:
            raise DataError(f"There is no column {name!r} for {role}. The columns are: {list(named.values())}.")
    return {role: named[plain_name(name)] for role, name in columns.items()}


def _both(given: Mapping[str, str], first: str, second: str) -> tuple[str, ...]:
    found = tuple(given[role] for role in (first, second) if role in given)
    if len(found) == 1:
        raise DataError(f"--columns needs both {first} and {second}, or neither.")
    return found


def _numbered(free: Mapping[str, str], stem: str) -> tuple[str, ...]:
    return tuple(free[f"{stem}_{number}"] for number in range(100) if f"{stem}_{number}" in free)


def _unranked_answers(free: Mapping[str, str]) -> tuple[str, ...]:
    sided = sided_columns(free.values())
    for stem in (*_ANSWERS, "model_response", "model_output", ""):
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
            raise DataError(
                f"It is unclear how to read a verdict from {[name for names in found for name in names]}. "
                "Choose with --columns verdict=NAME, or score_first=NAME score_second=NAME."
            )
        if found:
            return {kind: found[0]}
    raise DataError(
        f"Found two answers but no verdict among {list(free.values())}. "
        "Name it with --columns verdict=NAME, or score_first=NAME score_second=NAME."
    )


def _refusal(sample: Mapping[str, Any], named: Mapping[str, str]) -> DataError:
    if named.keys() & {"chosen_ids", "chosen_input_ids"}:
        return AlreadyTokenizedError("These rows hold token ids and no text. Pass them straight to the trainer.")
    if "message_tree_id" in named or any(isinstance(v, dict) and "replies" in v for v in sample.values()):
        return DataError("These rows are message trees, not pairs. Export two ranked replies to each prompt.")
    fix = "map them with --columns, such as: prompt=NAME chosen=NAME rejected=NAME"
    if named.keys() & {"messages", "conversations", *_ANSWERS}:
        return DataError(
            f"These rows are unpaired (one answer each, as for KTO or SFT): the columns are {list(sample)}. "
            f"Each row needs two answers to one prompt. If it has them, {fix}."
        )
    return DataError(f"Found no pair of answers among the columns {list(sample)}. To use them, {fix}.")
