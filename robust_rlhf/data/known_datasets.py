"""Public datasets and the layouts of other trainers, where the columns alone do not say how to read them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from robust_rlhf.data.cells import nested_paths, value_at
from robust_rlhf.text.columns import plain_name


@dataclass(frozen=True)
class KnownDataset:
    """How to read one dataset.

    Attributes:
        marks: the columns and nested fields by which it is recognised, with spaces between them.
        columns: roles, as `--columns` gives them.
        meanings: of its verdicts, as `--verdicts` gives them.
        labels: its kinds of verdict, if it has several. The user is asked which one to take.
        best_first: a list of answers that has no scores is in order, from the best.
        turn_marker: what stands before each speaker's name, where a conversation is written as one text.
    """

    marks: str
    columns: Mapping[str, str] = field(default_factory=dict)
    meanings: Mapping[Any, str] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    best_first: bool = False
    turn_marker: str | None = None

    def matches(self, sample: Mapping[str, Any]) -> bool:
        columns, marks = set(map(plain_name, sample)), self.marks.split()
        nested = nested_paths(sample, marks)
        return all(
            value_at(sample, mark) is not None if mark in nested else plain_name(mark) in columns for mark in marks
        )

    def turns(self, prompt: Any) -> Any:
        """The prompt as messages. Its first turn is the user's, and has no marker."""
        if not self.turn_marker or not isinstance(prompt, str):
            return prompt
        parts = ["User", *re.split(rf"{re.escape(self.turn_marker)}(User|Assistant)", prompt)]
        turns = zip(parts[::2], parts[1::2], strict=True)
        return [{"role": speaker.lower(), "content": said.strip()} for speaker, said in turns]


_GRADED = {-3: "first:3", -2: "first:2", -1: "first", 0: "tie", 1: "second", 2: "second:2", 3: "second:3"}
_NUMBERED = {"first": "response_1", "second": "response_2"}

KNOWN_DATASETS = {
    "UltraFeedback": KnownDataset(
        "instruction completions.0.response completions.0.overall_score",
        {"answers": "completions.response", "scores": "completions.overall_score"},
    ),
    "HelpSteer2 ratings": KnownDataset(
        "prompt response helpfulness correctness coherence complexity verbosity",
        {"answers": "response", "scores": "helpfulness"},
        turn_marker="<extra_id_1>",
    ),
    "HelpSteer2 preferences": KnownDataset(
        "prompt response_1 response_2 preference_strength preference_statement",
        _NUMBERED | {"verdict": "preference_strength"},
        _GRADED,
        turn_marker="<extra_id_1>",
    ),
    "HelpSteer3": KnownDataset(
        "context response_1 response_2 overall_preference individual_preference",
        _NUMBERED | {"verdict": "overall_preference"},
        _GRADED,
    ),
    "SHP": KnownDataset(
        "history human_ref_a human_ref_b labels",
        {"first": "human_ref_a", "second": "human_ref_b", "verdict": "labels"},
        {1: "first", 0: "second"},
    ),
    "WebGPT": KnownDataset("question.full_text answer_0 answer_1 score_0 score_1", {"prompt": "question.full_text"}),
    "summarize-from-feedback": KnownDataset(
        "info.post|info.article summaries.1.text choice",
        {"prompt": "info.title", "context": "info.post|info.article", "answers": "summaries.text", "verdict": "choice"}
        | {"strength": "extra.confidence"},
        {0: "first"},
    ),
    "PKU-SafeRLHF": KnownDataset(
        "response_0 response_1 better_response_id safer_response_id", labels=("better_response_id", "safer_response_id")
    ),
    "Stack Exchange": KnownDataset(
        "question answers.0.text answers.0.pm_score", {"answers": "answers.text", "scores": "answers.pm_score"}
    ),
    "PRISM": KnownDataset(
        "interaction_id user_prompt model_response score",
        {"prompt": "user_prompt", "answers": "model_response", "scores": "score", "group": "interaction_id"},
    ),
    "Community Alignment": KnownDataset(
        "first_turn_prompt first_turn_response_a first_turn_preferred_response",
        {"prompt": "first_turn_prompt", "answers": "first_turn_response", "verdict": "first_turn_preferred_response"},
    ),
    "ms-swift messages": KnownDataset(
        "messages rejected_messages", {"chosen": "messages", "rejected": "rejected_messages"}
    ),
    "ms-swift response": KnownDataset(
        "response rejected_response", {"chosen": "response", "rejected": "rejected_response"}
    ),
    "ms-swift": KnownDataset("messages rejected_response", {"chosen": "messages", "rejected": "rejected_response"}),
    "LLaMA-Factory list": KnownDataset("instruction output.1", best_first=True),
}

PREFERENCE_SPLITS = {"HuggingFaceH4/ultrafeedback_binarized": ("prefs", "sft", "gen")}
"""Datasets that have each split in several forms, such as `train_prefs` and `train_sft`. The first holds the pairs."""


def find_known(sample: Mapping[str, Any]) -> tuple[str | None, KnownDataset]:
    """The dataset that rows like `sample` come from, or None and a description that says nothing."""
    return next((item for item in KNOWN_DATASETS.items() if item[1].matches(sample)), (None, KnownDataset("")))


def known_meanings(sample: Mapping[str, Any], answers: Iterable[str], verdicts: Iterable[str]) -> Mapping[Any, str]:
    """What the verdicts mean, if these are the columns of a known dataset in their usual roles."""
    known = find_known(sample)[1]
    usual = [known.columns[role] for role in ("first", "second", "answers", "verdict") if role in known.columns]
    return known.meanings if list(map(plain_name, (*answers, *verdicts))) == list(map(plain_name, usual)) else {}
