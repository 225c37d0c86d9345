"""A pool of a policy's answers, the same number for each prompt."""

import json
from dataclasses import dataclass
from typing import Any

from robust_rlhf.columns import SYNONYMS, find_column, plain_name
from robust_rlhf.conversation import Text, assistant_text
from robust_rlhf.data.cells import as_answer, as_text
from robust_rlhf.data.layouts import is_known_column
from robust_rlhf.data.rows import converted
from robust_rlhf.data.sources import Source, read_rows
from robust_rlhf.errors import DataError
from robust_rlhf.storage import stored


@dataclass(frozen=True)
class PromptSamples:
    prompt: Text
    completions: list[str]


@stored("SamplePool")
@dataclass(frozen=True)
class SamplePool:
    """`cut_off` is the share of answers that met the length limit, and `key` identifies how they were drawn."""

    rows: list[PromptSamples]
    cut_off: float | None = None
    key: str | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0].completions)

    @property
    def prompts(self) -> list[Text]:
        """One for each of `answers`."""
        return [row.prompt for row in self.rows for _ in row.completions]

    @property
    def answers(self) -> list[str]:
        return [answer for row in self.rows for answer in row.completions]


def load_samples(source: Source) -> SamplePool:
    """Read rows of `prompt` and a list of `completions`, or one row for each `completion`."""
    by_prompt: dict[str, PromptSamples] = {}
    for prompt, answers in converted(
        read_rows(source, lambda name: is_known_column(name) or plain_name(name) in SYNONYMS["samples"]), _samples_in
    ):
        by_prompt.setdefault(json.dumps(prompt), PromptSamples(prompt, [])).completions.extend(answers)
    sizes = sorted({len(row.completions) for row in by_prompt.values()})
    if len(sizes) != 1 or sizes[0] < 2:
        raise DataError(f"{source}: every prompt needs the same number of answers, 2 or more. They have {sizes}.")
    return SamplePool(list(by_prompt.values()))


def _samples_in(row: dict[str, Any]) -> tuple[Text, list[str]]:
    values = {plain_name(name): value for name, value in row.items()}
    # Beside a list of samples, an `answer` is the reference.
    listing = find_column(values, "samples")
    if not (column := listing or find_column(values, "completion")):
        raise DataError("expected the columns `prompt` and `completions`")
    prompt, cell = as_text(values.get("prompt"), "prompt"), values[column]
    texts = [as_answer(answer, column) for answer in (cell if listing and isinstance(cell, list) else [cell])]
    return prompt, [text if isinstance(text, str) else assistant_text(prompt, text)[0] for text in texts]
