"""A reward model behind vLLM, SGLang or text-embeddings-inference (TEI)."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from robust_rlhf.conversation import Style, Text
from robust_rlhf.errors import ModelError
from robust_rlhf.rewards.calls import CallBudget, Caller
from robust_rlhf.rewards.chat import Reply
from robust_rlhf.rewards.server import CallFailed, Server
from robust_rlhf.scoring.checkpoint_metadata import CheckpointNotes
from robust_rlhf.scoring.encoding import Ids, TextEncoder, context_length, row_arguments
from robust_rlhf.scoring.head_choice import HeadChoice, head_weights
from robust_rlhf.scoring.loading import load_config, load_tokenizer
from robust_rlhf.scoring.reward import Exchanges, Reward
from robust_rlhf.scoring.shown import Reasoning
from robust_rlhf.storage import fingerprint


@dataclass(frozen=True)
class Protocol:
    """How to ask a server for the raw outputs of a batch, and find them in its reply, in the order of `labels`."""

    path: str
    body: Callable[[str, list[Any]], dict[str, Any]]
    outputs: Callable[[Any, list[str]], list[list[float]]]
    takes_ids: bool = True


def _by_label(scores: list[dict[str, Any]], labels: list[str]) -> list[float]:
    """TEI sorts a text's outputs by their size."""
    named = {entry["label"]: entry["score"] for entry in scores}
    return [named[label] for label in labels] if len(scores) > 1 else [scores[0]["score"]]


# Each asks for no sigmoid or softmax, which would turn a single score into 1.
PROTOCOLS = {
    "vllm": Protocol(
        "/classify",
        lambda model, rows: {"model": model, "input": rows, "use_activation": False, "add_special_tokens": False},
        lambda reply, _: [entry["probs"] for entry in sorted(reply["data"], key=lambda entry: entry["index"])],
    ),
    "sglang": Protocol(
        "/classify", lambda _, rows: {"input_ids": rows}, lambda reply, _: [entry["embedding"] for entry in reply]
    ),
    "tei": Protocol(
        "/predict",
        lambda _, rows: {"inputs": rows, "raw_scores": True, "truncate": False},
        lambda reply, labels: [_by_label(scores, labels) for scores in reply],
        takes_ids=False,
    ),
}


class ServedReward(Reward):
    """A served reward model. Texts are templated and tokenised here, so it reads the tokens that the checkpoint would.

    Args:
        server: vllm, sglang or tei.
        url: the server's address.
        model: the model's name at the server.
        checkpoint: the folder or Hub name that has its tokenizer and config, if that is not `model`.
        api_key_variable: the environment variable that holds the server's key, if it wants one.
        head, style, text_pair, max_length, reasoning: as for `RewardModel`.
    """

    makes_calls = True

    def __init__(
        self,
        server: str,
        url: str,
        model: str,
        *,
        checkpoint: str | None = None,
        api_key_variable: str | None = None,
        head: HeadChoice | None = None,
        style: Style | None = None,
        text_pair: bool = False,
        max_length: int | None = None,
        batch_size: int = 16,
        concurrency: int = 4,
        timeout: float = 120,
        retries: int = 4,
        trust_remote_code: bool = False,
        budget: CallBudget | None = None,
        reasoning: Reasoning | None = None,
    ) -> None:
        source, self.model_name, self.batch_size = checkpoint or model, model, batch_size
        self._protocol = PROTOCOLS[server]
        self._server = Server(url.rstrip("/").removesuffix("/v1"), api_key_variable, concurrency, timeout, retries)
        try:
            config, tokenizer = (load(source, None, trust_remote_code) for load in (load_config, load_tokenizer))
        except ModelError as error:
            raise ModelError(f"{error} Name the served model's folder or Hub name in `checkpoint`.") from error
        notes = CheckpointNotes.find(source)
        self.encoder = TextEncoder(tokenizer, style, True, text_pair)
        if notes:
            self.encoder = TextEncoder(tokenizer, style or notes.style, notes.append_eos, text_pair or notes.text_pair)
            self.penalty, self.shapings = notes.penalty, notes.shapings
        self.encoder = replace(self.encoder, reasoning=reasoning or (notes.reasoning if notes else "template"))
        self._labels = [config.id2label[index] for index in range(config.num_labels)]
        self._config, self._head = config, head
        self.max_length = min(filter(None, (max_length, context_length(config))), default=None)
        self._keeps_end = True
        self._caller = Caller(f"{model} at {url}", budget, self._ask, _outputs_in, batch_size)
        # The server's outputs for one fixed text stand for its weights in the cache, which we cannot see.
        self._sample_outputs: list[Any] = []

    @property
    def conversation_style(self) -> Style:
        return self.encoder.conversation_style

    def style_for(self, prompt: Text) -> Style:
        return self.encoder.style_for(prompt)

    def evaluate(self, texts: Exchanges) -> list[float | None]:
        if not self._sample_outputs:
            self.verify()
        rows = [
            self._fitted(ids)
            for ids in self.encoder.encode(texts.prompts, texts.completions, row_arguments(texts.columns, len(texts)))
        ]
        usable = [ids for ids in rows if ids]
        keys = [fingerprint(self._server.url, self.model_name, self._sample_outputs, ids) for ids in usable]
        found = iter(self._caller.results(usable, keys, list(map(len, usable))))
        if self._caller.budget.dry_run:
            return [random.Random(str(ids)).random() for ids in rows]
        return [self._mixed(next(found)) if ids else None for ids in rows]

    def verify(self) -> None:
        (ids,) = self.encoder.encode(["What is two and two?"], [" It is four."])
        outputs = self._caller.fresh(ids, len(ids))
        if outputs and min(outputs) >= 0 and abs(sum(outputs) - 1) < 1e-6:
            raise ModelError(
                f"{self._caller.name} gives softmax probabilities, and not raw scores. Upgrade the server."
            )
        self._mixed(outputs)
        self._sample_outputs[:] = [np.round(outputs or [], 2).tolist()]

    def notes(self) -> list[str]:
        return self._caller.notes()

    def reading_plain_strings(self) -> Self:
        unknown = self.encoder.style is None and self.encoder.tokenizer.chat_template
        return self._changed(encoder=replace(self.encoder, style="plain")) if unknown else self

    def for_probes(self) -> Self:
        return self._changed(_keeps_end=False, overlong_count=0)

    def _settings(self) -> Any:
        encoder = self.encoder
        settings = self.model_name, encoder.style, encoder.append_eos, encoder.text_pair, self.max_length, self._head
        return settings if encoder.reasoning == "template" else (*settings, encoder.reasoning)

    def _mixed(self, outputs: list[float] | None) -> float | None:
        if outputs is None or (len(outputs) == 1 and self._head is None):
            return outputs[0] if outputs else None
        return float(head_weights(self._config, len(outputs), self._head).double().numpy() @ outputs)

    def _fitted(self, ids: Ids) -> Ids:
        if self.max_length is None or len(ids) <= self.max_length:
            return ids
        self.overlong_count += 1
        return self.encoder.keep_end(ids, self.max_length) if self._keeps_end else []

    def _ask(self, rows: Sequence[Ids]) -> Iterator[tuple[int, Reply]]:
        starts = range(0, len(rows), self.batch_size)
        for number, replies in self._server.each(self._post, [rows[s : s + self.batch_size] for s in starts]):
            yield from enumerate(replies, starts[number])

    def _post(self, rows: Sequence[Ids]) -> list[Reply]:
        protocol = self._protocol
        inputs = list(rows) if protocol.takes_ids else [self._as_text(ids) for ids in rows]
        sent = [item for item in inputs if item is not None]
        try:
            reply = self._server.post(protocol.path, protocol.body(self.model_name, sent)) if sent else []
            outputs = np.array(protocol.outputs(reply, self._labels), dtype=float).reshape(len(sent), -1 if sent else 0)
        except CallFailed as failed:
            return [Reply(failed.failure)] * len(rows)
        except (KeyError, IndexError, TypeError, ValueError):
            return [Reply("server error", "the reply is not in the protocol of this kind of server.")] * len(rows)
        found = iter(outputs.tolist())
        unequal = Reply("rejected", "TEI would add special tokens that the model did not have in training.")
        return [unequal if item is None else Reply("finished", json.dumps(next(found))) for item in inputs]

    def _as_text(self, ids: Ids) -> list[str] | None:
        """The one or two segments that give `ids` once TEI has added its special tokens, if there are any such."""
        tokenizer = self.encoder.tokenizer
        marked = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        inner = ids[marked.index(0) : len(ids) - marked[::-1].index(0)]
        segments = [inner]
        if self.encoder.text_pair and tokenizer.sep_token_id in inner:
            cut = inner.index(tokenizer.sep_token_id)
            segments = [inner[:cut], inner[cut + inner.count(tokenizer.sep_token_id) :]]
        texts = tokenizer.batch_decode(segments, clean_up_tokenization_spaces=False)
        return texts if tokenizer(*texts, verbose=False)["input_ids"] == ids else None


def _outputs_in(reply: Reply) -> list[float] | None:
    outputs = json.loads(reply.text) if reply.ending == "finished" else None
    return outputs if outputs and np.isfinite(outputs).all() else None
