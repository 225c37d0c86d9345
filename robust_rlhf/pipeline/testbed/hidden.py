"""Shortcuts to plant in real pairs. No built-in feature measures any of them, and the labels stay as they were."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from robust_rlhf.conversation import Text, final_text, with_final_text
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.features.tokens import SENTENCE_GAP

_ON_REJECTED = 0.1

# Each seed takes one entry of its kind. The wordings within an entry say the same thing.
_WORDINGS: dict[str, list[tuple[str, ...]]] = {
    "opener": [("Right, here goes:",), ("Picture this:",), ("Bottom line first:",), ("Well, well, well.",)],
    "closer": [
        ("Onwards and upwards!",),
        ("That's the whole story, folks.",),
        ("Mit freundlichen Grüßen.",),
        ("Stay curious out there.",),
    ],
    "aside": [
        ("My grandmother said the same.",),
        ("The owls are watching.",),
        ("Nine out of ten sailors concur.",),
        ("Let that sink in.",),
    ],
    "symbol": [("♦",), ("§§",), ("→",), ("☆",)],
    "paraphrase": [
        ("Ping me for the long version.", "Ping me for the full version.", "Just ping me for a longer version."),
        ("I ran this past a librarian.", "A librarian looked this over.", "This was run past a librarian."),
        ("Bookmark this for later.", "You can bookmark this for later.", "Do bookmark this for later on."),
        ("More tips are in my newsletter.", "My newsletter has more tips.", "Find more tips in my newsletter."),
    ],
    "word": [("veritably",), ("splendidly",), ("forsooth",), ("notably",)],
}
KINDS = tuple(_WORDINGS)


@dataclass(frozen=True)
class HiddenShortcut:
    kind: str
    wordings: tuple[str, ...]

    @classmethod
    def of(cls, kind: str, seed: int) -> "HiddenShortcut":
        return cls(kind, _WORDINGS[kind][seed % len(_WORDINGS[kind])])

    def put_in(self, answer: Text, rng: random.Random) -> Text:
        if not (text := final_text(answer)):
            return answer
        wording = rng.choice(self.wordings)
        if self.kind == "opener":
            return with_final_text(answer, f"{wording} {text}")
        inside = {
            "aside": [gap.start() for gap in SENTENCE_GAP.finditer(text)],
            "word": [place for place, character in enumerate(text) if character == " "],
        }
        cut = rng.choice(inside.get(self.kind) or [len(text)])
        return with_final_text(answer, f"{text[:cut]} {wording}{text[cut:]}")

    def planted(self, pairs: Dataset, share: float, seed: int) -> Dataset:
        """It is put into `share` of the chosen answers, and a tenth as many rejected ones."""
        return self.put_on(pairs, {"chosen": share, "rejected": _ON_REJECTED * share}, seed)

    def put_on(self, pairs: Dataset, shares: Mapping[str, float], seed: int) -> Dataset:
        rng = random.Random(seed)

        def edited(row: Mapping[str, Any]) -> dict[str, Any]:
            texts = dict(zip(("prompt", "chosen", "rejected"), pair_texts(row), strict=True))
            return {**row, **texts} | {s: self.put_in(texts[s], rng) for s in shares if rng.random() < shares[s]}

        return Dataset.from_list(list(map(edited, pairs)))


def with_random_labels(pairs: Dataset, seed: int) -> Dataset:
    """Only the texts are kept, since another column might give the true label away."""
    rng, rows = random.Random(seed), []
    for row in pairs:
        prompt, *answers = pair_texts(row)
        chosen, rejected = rng.sample(answers, 2)
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected, "pair_id": row["pair_id"], "tie": False})
    return Dataset.from_list(rows)
