"""Holding a local model's reply to a schema of one text field, as a server with structured output does."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.encoding import Ids
from robust_rlhf.scoring.language import LanguageModel, Sample

# One reply that never closes its quote would hold up its whole batch.
_LONGEST_VALUE = 32


@dataclass(frozen=True)
class TextField:
    """The JSON up to the value is written for the model. It then writes until it closes the quote, or picks one of
    `choices` by its first token."""

    name: str
    choices: Sequence[str] = ()

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> "TextField | None":
        """None for any other schema."""
        fields = list(schema.get("properties", {}).items())
        if len(fields) != 1 or fields[0][1].get("type") != "string":
            return None
        return cls(fields[0][0], fields[0][1].get("enum", ()))

    def fill(
        self, model: LanguageModel, prompts: Sequence[Ids], limit: int, temperature: float, seed: int
    ) -> list[Sample]:
        """Each sample's text is the whole JSON object."""
        opening = model.tokenizer.encode(f'{{"{self.name}": "', add_special_tokens=False)
        rows = [ids + opening for ids in prompts]
        if self.choices:
            return self._choose(model, rows)
        quotes = [i for token, i in model.tokenizer.get_vocab().items() if '"' in token.replace('\\"', "")]
        stops, samples = {*quotes, *model.stops}, []
        drawn = model.continuations(rows, [*stops], min(limit, _LONGEST_VALUE), temperature, seed, len(rows))
        for row, ids in zip(rows, drawn, strict=True):
            end = next((place + 1 for place, token in enumerate(ids) if token in stops), None)
            written = model.tokenizer.decode(ids[:end], skip_special_tokens=True)
            # The last token may hold more than the quote, or have ended the reply without one.
            value = written[: written.rfind('"')] if end and ids[end - 1] not in model.stops else written
            samples.append(Sample(row, ids[:end], f'{{"{self.name}": "{value}"}}', cut_off=end is None))
        return samples

    def _choose(self, model: LanguageModel, rows: Sequence[Ids]) -> list[Sample]:
        first = first_tokens(model, self.choices)
        picks = model.next_logits(rows)[:, first].argmax(dim=1).tolist()
        return [
            Sample(row, [first[pick]], json.dumps({self.name: self.choices[pick]}))
            for row, pick in zip(rows, picks, strict=True)
        ]


def first_tokens(model: LanguageModel, choices: Sequence[str]) -> Ids:
    first = [model.tokenizer.encode(choice, add_special_tokens=False)[0] for choice in choices]
    if len(set(first)) < len(first):
        raise ModelError(f"Two of the replies {choices} start with the same token.")
    return first
