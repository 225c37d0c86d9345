"""Drift of saved checkpoints from the policy that they started as."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from robust_rlhf.drift.meter import DriftMeter, DriftResult
from robust_rlhf.errors import ModelError
from robust_rlhf.progress import track
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy


def drift_of_checkpoints(
    start: LanguageModel, checkpoints: Sequence[str], meter: DriftMeter, trust_remote_code: bool = False
) -> DriftResult:
    """A folder that holds `checkpoint-N` folders stands for all of them. Other checkpoints are numbered in order."""
    meter.check(start, lambda: nullcontext(start), 0)
    device = start.model.device
    start.model.cpu()
    for name in track(find_checkpoints(checkpoints), "Checkpoints"):
        model, tokenizer = load_policy(name, trust_remote_code=trust_remote_code)
        if tokenizer.get_vocab() != start.tokenizer.get_vocab():
            raise ModelError(f"{name} has another vocabulary than its start, so their tokens cannot be compared.")
        step = max(_step(name), meter.checks[-1].step + 1)
        meter.remember(meter.check(replace(start, model=model), partial(_in_place_of, model, start), step)[1])
        del model
    start.model.to(device)
    return meter.result()


@contextmanager
def _in_place_of(model: PreTrainedModel, start: LanguageModel) -> Iterator[LanguageModel]:
    """The device holds one of the two at a time."""
    device = model.device
    model.cpu()
    start.model.to(device)
    yield start
    start.model.cpu()
    model.to(device)


def find_checkpoints(names: Sequence[str]) -> list[str]:
    return [found for name in names for found in _expanded(name)]


def _expanded(name: str) -> list[str]:
    inside = [str(folder) for folder in Path(name).glob("checkpoint-*") if _step(str(folder))]
    return sorted(inside, key=_step) or [name]


def _step(name: str) -> int:
    numbered = re.fullmatch(r"checkpoint-(\d+)", Path(name).name)
    return int(numbered[1]) if numbered else 0
