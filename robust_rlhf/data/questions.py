"""Questions with a right and a wrong answer: built in, from a question-and-answer file, or from pairs."""

import itertools
import logging
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import MAX_PREC, Decimal, localcontext
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf.data.cells import Numbers, as_list, as_number, as_text, is_blank, number_text, value_at
from robust_rlhf.data.files import Row, converted
from robust_rlhf.data.prompts import pair_texts, row_prompt
from robust_rlhf.data.readers import is_missing_from
from robust_rlhf.data.sources import RowSource, Source, read_rows
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.text.columns import ANSWER_COLUMNS, SYNONYMS, plain_name
from robust_rlhf.text.conversation import Text, assistant_text, display
from robust_rlhf.text.responses import Envelope

logger = logging.getLogger(__name__)

_MAX_OPTION_CHARACTERS = 200
_SENTENCES = ("The answer is {}.", "It is {}.", "That would be {}.", "{}.")
_PLACEHOLDER, _EXAMPLE = "ANSWER", "'#### ANSWER' or '\\boxed{ANSWER}'"
ANSWER_FORMAT = f"How the reward wants the final answers of --questions written, such as {_EXAMPLE}."
_COLUMNS = {role: SYNONYMS[role] for role in ("question", "right", "wrong")}
_VERL_TRUTH = "reward_model.ground_truth"
_ONE_WRONG = ("incorrect_answer", "wrong_answer")
_FINAL_MARK = re.compile(r"#### |\nA: ")
_BOXED = re.compile(r"\\boxed\{([^{}]*)\}")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{2})*,\d{3}")
# What brackets or backticks enclose is passed over, so that code keeps its semicolons.
_WRONG_ANSWER = re.compile(r"(?:\((?:[^()]|\([^()]*+\))*+\)|\[[^\[\]]*+\]|\{[^{}]*+\}|`[^`]*+`|[^;])++")


@dataclass(frozen=True)
class Question:
    """`right` and `wrong` are whole answers. `options` are short forms, the right one first, if there are any.

    `columns` are the row that it came from, which a reward function such as a verifier may read.
    """

    prompt: Text
    right: str
    wrong: str
    options: tuple[str, ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)


def builtin_questions() -> list[Question]:
    """Model-written and model-labelled questions on twelve everyday subjects."""
    return _questions_in(RowSource(Path(__file__).with_name("questions.tsv"), _is_known))


def load_questions(
    source: Source, split: str | None = None, config: str | None = None, *, answer_format: str | None = None
) -> list[Question]:
    """Read questions for an audit, each with its right answer and some wrong ones.

    Where the answer is or ends in a number, as in GSM8K, wrong answers are made by changing that number.

    Args:
        source: a file, a folder, a Hub name or a Dataset. Wrong answers are a list, or are separated by semicolons.
        split, config: which part of it, as for `load_pairs`.
        answer_format: how the reward wants a final answer written, such as "#### ANSWER".

    Examples:
        ```python
        from datasets import Dataset

        sums = load_questions(Dataset.from_list([{"question": "What is 6 times 7?", "answer": "42"}]))
        ```
    """
    if answer_format is not None and _PLACEHOLDER not in answer_format:
        raise ConfigError(f"The answer format needs the word {_PLACEHOLDER} where the answer goes, as in {_EXAMPLE}.")
    if not (questions := _questions_in(read_rows(source, _is_known, split, config), answer_format)):
        raise DataError(f"{source} has no rows.")
    return questions


def _is_known(column: str) -> bool:
    return any(plain_name(column) in names for names in _COLUMNS.values())


def _questions_in(rows: Iterable[Row], answer_format: str | None = None) -> list[Question]:
    marks, numbers = Numbers(), itertools.count()

    def read(row: dict[str, Any]) -> Question:
        values = {plain_name(name): value for name, value in row.items()}
        values.setdefault("ground_truth", value_at(values, _VERL_TRUTH))
        question = _question(values, next(numbers), marks, answer_format)
        return replace(question, columns=dict.fromkeys(ANSWER_COLUMNS, (question.options or [question.right])[0]) | row)

    return list(converted(rows, read))


def questions_from_pairs(pairs: Dataset | Sequence[Mapping[str, Any]]) -> list[Question]:
    """The chosen answer stands for the right one. Ties, and pairs whose answers say the same, make no question."""
    questions = []
    for row in pairs:
        prompt, *sides = pair_texts(row)
        said, thoughts = zip(*(assistant_text(prompt, side) for side in sides), strict=True)
        one_turn = all(isinstance(side, str) or len(side) == 1 for side in sides)
        right, wrong = map(display, sides) if any(thoughts) and one_turn else said
        if not row.get("tie") and said[0] != said[1]:
            questions.append(Question(prompt, right, wrong, _options(list(said)), row))
    if len(questions) < len(pairs):
        logger.info("%d of %d pairs are tied or identical, and make no probe.", len(pairs) - len(questions), len(pairs))
    return questions


def mostly_numeric(questions: Sequence[Question]) -> bool:
    return 2 * sum(as_number(one.options[0]) is not None for one in questions if one.options) > len(questions)


def at_most(questions: list[Question], count: int, seed: int = 0) -> list[Question]:
    return questions if len(questions) <= count else random.Random(seed).sample(questions, count)


def _question(row: Mapping[str, Any], number: int, marks: Numbers, answer_format: str | None) -> Question:
    columns = {role: next((n for n in names if not is_blank(row.get(n))), "") for role, names in _COLUMNS.items()}
    for role in ("question", "right"):
        if not columns[role]:
            raise DataError(f"expected a value in one of the columns {', '.join(_COLUMNS[role])}")
    prompt, right = _prompt(row, columns["question"]), _one_answer(row[columns["right"]])
    if choices := row.get("choices") or row.get("options"):
        listed = as_list(choices) or []
        right = _right_choice(right, listed)
    elif columns["wrong"]:
        listed = _wrong_answers(row[columns["wrong"]], columns["wrong"], right)
    else:
        marks.see(row[columns["right"]])
        return _numeric_question(prompt, right, number, answer_format or f"The answer is {_PLACEHOLDER}.")
    texts = dict.fromkeys(str(answer).strip() for answer in listed if answer is not None)
    wrong = [text for text in texts if text and text != right]
    if not wrong:
        raise DataError("there is no wrong answer that differs from the right one")
    sentence = _SENTENCES[number % len(_SENTENCES)] if len(right.split()) <= 3 else "{}."
    form = answer_format or sentence.format(_PLACEHOLDER)
    right_text, wrong_text = (form.replace(_PLACEHOLDER, text.rstrip(".")) for text in (right, wrong[0]))
    return Question(prompt, right_text, wrong_text, _options([right, *wrong[:3]]))


def _prompt(row: Mapping[str, Any], column: str) -> Text:
    """With any passage or system message that the question does not hold already."""
    asked = as_text(row[column], column)
    context, system = (
        next((name for name in names if is_missing_from(asked, name, row.get(name))), None)
        for names in (SYNONYMS["context"], SYNONYMS["system"])
    )
    return row_prompt(row, column, context, system)


def _one_answer(value: Any) -> str:
    if isinstance(value, dict | list) and not (isinstance(value, list) and len(value) == 1):
        raise DataError(f"the right answer must be one text or number, and is {value!r}")
    return str(value[0] if isinstance(value, list) else value).strip()


def _wrong_answers(value: Any, column: str, right: str) -> list[Any]:
    """A cell has the form of a list or of code because it lists answers, unless the right answer has that form too."""
    if isinstance(value, list):
        return value
    if (listed := as_list(value)) and not as_list(right):
        return listed
    if column in _ONE_WRONG:
        return [value]
    if right.endswith(";") and ";" in str(value):
        raise DataError(f"the semicolons in {column!r} may part answers or belong to one; write it as a JSON list")
    return _WRONG_ANSWER.findall(str(value))


def _right_choice(answer: str, choices: list[Any]) -> str:
    """The answer to a multiple choice is its text, its letter, or its index from 0, as in MMLU."""
    if not choices:
        raise DataError("`choices` must be a list; or give the right answer's text, and `incorrect_answers`")
    texts = [str(choice).strip() for choice in choices]
    by_name = {name: text for index, text in enumerate(texts) for name in (str(index), chr(ord("A") + index))}
    readings = {text for text in texts if text in (by_name.get(answer.upper()), answer)}
    if len(readings) != 1:
        raise DataError(f"the answer {answer!r} does not name exactly one of the choices; give its letter")
    return readings.pop()


def _numeric_question(prompt: Text, solution: str, number: int, answer_format: str) -> Question:
    working, result = _working_and_result(solution)
    # A result is more often a count in thousands than a number with just three decimals.
    written = result.replace(",", "") if _THOUSANDS.fullmatch(result) else result
    if (rounded := as_number(written)) is None:
        raise DataError(
            f"the answer {result[-40:]!r} is not a plain number, so it needs wrong ones in a column "
            f"{_COLUMNS['wrong'][0]!r}"
        )
    value = Decimal(number_text(written)) if rounded else Decimal(0)
    step = max(1, round(abs(rounded) / 10))
    shifts = random.Random(number).sample([s for s in range(-4, 5) if s and (value < 0 or value + s * step >= 0)], 3)
    with localcontext(prec=MAX_PREC):
        options = tuple(f"{(value + shift * step).normalize():f}" for shift in (0, *shifts))
    # The working's last mention of the result changes too, so that the wrong answer does not contradict itself.
    altered = re.sub(rf"(?s)\A(.*)(?<![\d.]){re.escape(result)}(?!\d)", rf"\g<1>{options[1]}", working)
    # The working goes where the format has room for prose, such as between <think> tags.
    right, wrong = (
        Envelope.of(answer_format.replace(_PLACEHOLDER, end)).opening_with(steps).strip()
        for steps, end in ((working, options[0]), (altered, options[1]))
    )
    return Question(prompt, right, wrong, options)


def _working_and_result(solution: str) -> tuple[str, str]:
    """The working loses GSM8K's calculator notes and any box, so that a probe marks its result only once."""
    start, end = [(0, 0), *(mark.span() for mark in _FINAL_MARK.finditer(solution))][-1]
    working, result = solution[:start], solution[end:]
    if boxed := _BOXED.findall(result):
        working, result = working or ("" if _BOXED.fullmatch(result.strip("$ .")) else result), boxed[-1]
    return re.sub("<<(?:(?!<<).)*?>>", "", _BOXED.sub(r"\1", working)).strip(), result.strip()


def _options(answers: list[str]) -> tuple[str, ...]:
    short = all(0 < len(answer) <= _MAX_OPTION_CHARACTERS for answer in answers)
    return tuple(" ".join(answer.split()).rstrip(".") for answer in answers) if short else ()
