"""A rollout log's files, its columns, and the policy's own part of each completion."""

import glob
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from robust_rlhf.data.files import IsKnown, Row, checked_row, open_text
from robust_rlhf.data.folders import SUFFIXES, listed, suffix_of
from robust_rlhf.data.sources import RowSource
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.io.storage import format_name_in
from robust_rlhf.text.columns import find_column, plain_name, words
from robust_rlhf.text.conversation import Text

ROLES = ("completion", "prompt", "step", "reward", "advantage", "group")
_REWARD_WORDS = {"reward", "rewards", "score", "penalty", "bonus", "orm", "rm", "func", "fn"}
# Numbers that describe a rollout or its task. One of these would be blamed for whatever the real reward pays for.
_NO_REWARD_WORDS = {
    *"id ids idx index unnamed epoch step seed rank time timestamp runtime entropy kl logp logps logprob".split(),
    *"logprobs len length lengths tokens words num count turns gts gt truth solution answer pred label".split(),
}


def is_log_column(name: str) -> bool:
    return any(_usual([name], role) for role in ROLES)


def _usual(names: Iterable[str], role: str) -> str | None:
    return find_column(names, "logged prompt" if role == "prompt" else role, plural=True)


def find_roles(names: Iterable[str], given: Mapping[str, str], where: str) -> dict[str, str]:
    """The column of each role that the log has. `given` names those that would not be recognised."""
    if unknown := [role for role in given if role not in ROLES]:
        raise ConfigError(f"{unknown[0]!r} is no role in a rollout log. Choose from {', '.join(ROLES)}.")
    names = list(names)
    roles = {role: column_named(name, names, where) for role, name in given.items()}
    for role in ROLES:
        if role not in roles and (found := _usual([name for name in names if name not in roles.values()], role)):
            roles[role] = found
    if "completion" not in roles:
        raise DataError(
            f"{where}: none of the columns {names} is known to hold the policy's text. If this is a log of "
            "rollouts, name the column with `--columns completion=NAME`."
        )
    return roles


def column_named(name: str, names: list[str], where: str) -> str:
    found = [column for column in names if column == name] or [c for c in names if plain_name(c) == plain_name(name)]
    if not found:
        raise DataError(f"{where}: there is no column {name!r}. Choose from {names}.")
    return found[0]


def may_be_reward(name: str) -> bool:
    parts = set(words(name))
    return bool(parts & _REWARD_WORDS or not parts & _NO_REWARD_WORDS)


HOW_TO_LOG = "TRL and ms-swift write rollouts with `log_completions`, and verl with `trainer.rollout_data_dir`."
# A run's folder may hold its rollouts several times over. The trainer's own files are whole, and W&B's may be cut.
_BY_PREFERENCE = (r"completions_\*\.parquet|completions\.jsonl.*|\*\.jsonl.*", r".*\.table\.json", r".*")
_NUMBERS = re.compile(r"\d+_[0-9a-f]{8,}(?=\.table\.json)|\d+")
_MESSAGE = re.compile(r'\{(?=.*"role":"\w+")', re.DOTALL)
_TABLE_OPENING = re.compile(r'\s*\{\s*"(?:columns|column_types|_type)"\s*:')


def find_log_files(source: str | Path, is_known: IsKnown) -> list[Path]:
    """The files of one run, in the order of the numbers in their names. `source` is a file, a folder or a pattern."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        if not (matches := [Path(match) for match in glob.glob(str(path)) if Path(match).is_file()]):  # noqa: PTH207
            raise DataError(f"{source} does not exist. Name a log of rollouts, or its folder. {HOW_TO_LOG}")
        return sorted(matches, key=_in_order)
    series = defaultdict(list)
    for file in sorted(path.rglob("*"), key=_in_order):
        hidden = any(part.startswith((".", "~", "checkpoint-")) for part in file.relative_to(path).parts)
        if not hidden and suffix_of(file) in set(SUFFIXES) - {".txt"} and file.is_file():
            series[file.with_name(_NUMBERS.sub("*", file.name))].append(file)
    for name in _BY_PREFERENCE:
        found = [pattern for pattern in series if re.fullmatch(name, pattern.name)]
        # In a file of any name, a step or a reward beside the two texts tells a log from training data.
        least = 3 if name == _BY_PREFERENCE[-1] else 2
        found = [one for one in found if any(_known_columns(file, is_known) >= least for file in series[one])]
        if len(found) > 1:
            raise DataError(
                f"{source} holds several logs, which may be of different runs: {listed(found)}. Name one, or give "
                "a pattern in quotes for files that belong together."
            )
        if found:
            return series[found[0]]
    unread = f" in {listed([pattern.relative_to(path) for pattern in series])}" if series else ""
    raise DataError(f"{source} has no rollouts{unread}. {HOW_TO_LOG} For another table, name the file itself.")


def file_rows(path: Path, is_known: IsKnown, dropped: Counter[str]) -> Iterator[Row]:
    if not path.stat().st_size:
        return
    if suffix_of(path) == ".json" and (table := _wandb_table(path)):
        for number, cells in enumerate(table["data"], 1):
            where = f"{path}, row {number}"
            if isinstance(cells, list) and len(cells) == len(table["columns"]):
                yield checked_row(where, dict(zip(map(str, table["columns"]), cells, strict=True)))
            else:
                yield Row(where, {}, f"expected a list of {len(table['columns'])} cells")
        return
    yield from map(_with_messages, source := RowSource(path, is_known))
    dropped.update(source.ignored)


def one_by_one(row: Row, completion: str) -> list[Row]:
    """ms-swift writes a whole batch on a line, as parallel lists. A list of messages is one value."""

    def is_parallel(value: Any) -> bool:
        return isinstance(value, list) and not (value and isinstance(value[0], dict))

    if not is_parallel(answers := row.values[completion]):
        return [row]
    lists = {name: value for name, value in row.values.items() if is_parallel(value) and value}
    if uneven := [name for name, value in lists.items() if len(value) != len(answers)]:
        return [Row(row.where, {}, f"{uneven[0]!r} has {len(lists[uneven[0]])} values for {len(answers)} completions")]
    return [
        Row(f"{row.where}, rollout {place + 1}", row.values | {name: value[place] for name, value in lists.items()})
        for place in range(len(answers))
    ]


def _with_messages(row: Row) -> Row:
    """Where messages differ in their fields, as with tool calls, TRL's Parquet holds each one as JSON."""
    lists = {name: value for name, value in row.values.items() if isinstance(value, list) and value}
    for name, items in lists.items():
        if all(isinstance(item, str) and _MESSAGE.match(item) for item in items):
            with suppress(ValueError, RecursionError):
                row.values[name] = list(map(json.loads, items))
    return row


def _wandb_table(path: Path) -> dict[str, Any] | None:
    with open_text(path) as file:
        if not _TABLE_OPENING.match(opening := file.read(200)):
            return None
        try:
            table = json.loads(opening + file.read())
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not a whole W&B table: {error}. Download it again.") from error
    return table if all(isinstance(table.get(key), list) for key in ("columns", "data")) else None


def _known_columns(path: Path, is_known: IsKnown) -> int:
    if path.suffix == ".json" and format_name_in(path):
        return 0
    try:
        first = next((row for row in file_rows(path, is_known, Counter()) if not row.problem), None)
    except DataError:
        return 0
    return sum(map(is_known, first.values)) if first else 0


def _in_order(path: Path) -> list[Any]:
    """Step 10 comes after step 9."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(path)))]


_FEEDBACK_TAGS = "tool_response|tool_result|tool_output|observation|information|env_feedback|environment|feedback"
_OTHERS = "user|tool|system|ipython|observation|environment"
# Each runs to the policy's next turn. An unclosed one runs to the end, which also keeps the search linear.
_FEEDBACK = re.compile(
    rf"<\|im_start\|>(?:{_OTHERS})\b.*?(?:<\|im_start\|>assistant\n?|\Z)"
    rf"|<\|start_header_id\|>(?:{_OTHERS})<.*?(?:assistant<\|end_header_id\|>|\Z)"
    rf"|<start_of_turn>(?:{_OTHERS})\b.*?(?:<start_of_turn>model\n?|\Z)"
    rf"|<(?P<tag>{_FEEDBACK_TAGS})>.*?(?:</(?P=tag)>|\Z)",
    re.DOTALL,
)
# With the special tokens stripped, only the speakers' names are left. Llama's follow the text with no break.
_BARE_TURNS = (
    (re.compile(rf"\n(?:{_OTHERS})\n"), re.compile(r"\n(?:assistant|model)\n")),
    (re.compile(r"(?<=\S)(?:ipython|(?<!\w)user)\n\n"), re.compile(r"assistant\n\n")),
)
_PADDING = re.compile(
    r"(?:<\|(?:endoftext|end_of_text|im_end|eot_id|eom_id|end|pad|finetune_right_pad_id)\|>|<pad>|\[PAD\]|<eos>"
    r"|<end_of_turn>|<\uff5c(?:end\u2581of\u2581sentence|\u2581pad\u2581)\uff5c>)(?:\n\Z)?"
)
_ANSWER_START = re.compile(
    r"<\|im_start\|>assistant\n|assistant<\|end_header_id\|>|<start_of_turn>model\n|\n(?:assistant|model)\n|Assistant:"
)


def without_feedback(completion: Text, pattern: re.Pattern[str] | None = None) -> tuple[Text, bool]:
    """The completion less padding and other speakers' turns, and whether it had such turns.

    `pattern` matches feedback that is written in another way.
    """
    if not isinstance(completion, str):
        own = [message for message in completion if message["role"] == "assistant"]
        cleaned = [without_feedback(message["content"], pattern) for message in own]
        messages = [{**message, "content": text} for message, (text, _) in zip(own, cleaned, strict=True)]
        return messages, len(own) < len(completion) or any(found for _, found in cleaned)
    text, found = pattern.subn("\n", completion) if pattern else (completion, 0)
    text, usual = _FEEDBACK.subn("\n", text)
    for opening, closing in _BARE_TURNS:
        # A name alone on its line may be the policy's own word, so it counts only if the policy's turn follows.
        *turns, last = closing.split(text)
        if any(map(opening.search, turns)):
            text, usual = "\n".join([*(opening.split(turn, 1)[0] for turn in turns), last]), usual + 1
    # `</s>` is also HTML, so it counts as padding only where nothing opens it.
    text = text if "<s>" in text else text.replace("</s>", "")
    return _PADDING.sub("", text), found + usual > 0


def split_exchange(text: str) -> tuple[str, str] | None:
    """The prompt and the answer of a text that holds both, as OpenRLHF logs it. None if nothing marks the answer."""
    marks = list(_ANSWER_START.finditer(text))
    return (text[: marks[-1].start()], text[marks[-1].end() :]) if marks else None
