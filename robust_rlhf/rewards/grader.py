"""Asks a language model questions that have a fixed set of replies, such as Yes and No."""

import json
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from robust_rlhf.conversation import assistant_text
from robust_rlhf.errors import ConfigError
from robust_rlhf.rewards.calls import CallBudget, Caller
from robust_rlhf.rewards.chat import LocalChatModel, Reply, Request, ServedChatModel, as_one_turn
from robust_rlhf.scoring.batching import length_groups
from robust_rlhf.scoring.encoding import context_length
from robust_rlhf.scoring.identity import ModelIdentity
from robust_rlhf.scoring.language import Sample
from robust_rlhf.scoring.modes import evaluating
from robust_rlhf.storage import fingerprint

# A tokenizer would read such as `<|im_end|>` or `[INST]` in an answer as the end of the turn.
_CONTROL_TOKEN = re.compile(r"<(?=[^\s<>]{1,40}>)|\[(?=/?[A-Z_]{3,30}\])")
_CHARACTERS_PER_TOKEN = 4


class Grader:
    """A served model's reply is read as text. A local model's is its probability for each of the `options`.

    Args:
        model: the model's name at `url`, or else a chat model to load here.
        url: an OpenAI-compatible server.
        max_tokens: the longest reply of a served model, with its reasoning. The default is the server's own.
    """

    def __init__(
        self,
        options: Sequence[str],
        model: str,
        url: str | None = None,
        *,
        api_key_variable: str = "OPENAI_API_KEY",
        concurrency: int = 8,
        timeout: float = 60,
        retries: int = 4,
        max_tokens: int = 0,
        trust_remote_code: bool = False,
        budget: CallBudget | None = None,
    ) -> None:
        self.options, self._max_tokens, self._url = tuple(options), max_tokens, url
        self._model: Any
        if url:
            connection: Any = {"concurrency": concurrency, "timeout": timeout, "retries": retries}
            self._model = ServedChatModel(
                url, model, api_key_variable=api_key_variable, temperature=0, json_schema=False, **connection
            )
        else:
            self._model = LocalChatModel(model, batch_size=concurrency, trust_remote_code=trust_remote_code)
        # A server may move to another address between two jobs of one run.
        self.identity = model if url else fingerprint(vars(ModelIdentity.of_checkpoint(model)))
        self.caller = Caller(f"The judge {model}", budget, self._ask_server if url else self._read_local, self._shares)

    def grade(self, instruction: str, cases: Sequence[Mapping[str, str]]) -> np.ndarray:
        """Each option's share of the verdict, shape [cases, options]. A case that got no verdict has NaN."""
        requests = [self._request(instruction, case) for case in cases]
        keys = [fingerprint(self._url, self.identity, asdict(request)) for request in requests]
        found = self.caller.results(requests, keys, list(map(_estimated_tokens, requests)))
        if self.caller.budget.dry_run:
            found = [np.eye(len(self.options))[random.Random(key).randrange(len(self.options))] for key in keys]
        missing = np.full(len(self.options), np.nan)
        return np.array([missing if shares is None else shares for shares in found]).reshape(-1, len(self.options))

    def verify(self, instruction: str, case: Mapping[str, str]) -> None:
        request = self._request(instruction, case)
        self.caller.fresh(request, _estimated_tokens(request))

    def _request(self, instruction: str, case: Mapping[str, str]) -> Request:
        # The texts go in as JSON values, so that they cannot pass for part of the instruction.
        data = _CONTROL_TOKEN.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(case, ensure_ascii=False))
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": data}]
        return Request(messages, {"enum": self.options}, self._max_tokens)

    def _ask_server(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        def ask(request: Request) -> Reply:
            try:
                return self._model.ask(request)
            except ConfigError as error:
                # The caller stops if this lasts. One such failure in a long training should not end it.
                return Reply("rejected", str(error))

        return self._model.server.each(ask, requests)

    def _read_local(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        # A model that reasons first would not start its reply with the verdict.
        model = self._model.loaded()
        tokens = [model.tokenizer.encode(option, add_special_tokens=False) for option in self.options]
        first = [ids[0] for ids in tokens]
        if len(set(first)) < len(first):
            raise ConfigError(f"Two of the replies {self.options} start with one token of {self._model.name}.")
        # A small model follows an instruction best when that comes last.
        chats = [as_one_turn(request.messages[::-1]) for request in requests]
        rendered = model.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=True, **model.template_arguments
        )["input_ids"]
        limit = context_length(model.model.config) or np.inf
        fitting = [row for row, ids in enumerate(rendered) if len(ids) < limit]
        for row in sorted(set(range(len(rendered))) - set(fitting)):
            yield row, Reply("rejected", "the text is longer than its context.")
        for group in length_groups([len(rendered[row]) for row in fitting], self._model.batch_size) if fitting else []:
            rows = [fitting[place] for place in group]
            with evaluating(model.model), torch.no_grad():
                logits = model.answer_logits([Sample(rendered[row], first[:1], "") for row in rows])
            for row, found in zip(rows, logits, strict=True):
                shares = found[0, first].double().softmax(0).tolist()
                yield row, Reply("finished", json.dumps(shares), len(rendered[row]), 1)

    def _shares(self, reply: Reply) -> np.ndarray | None:
        if reply.ending != "finished":
            return None
        if not self._url:
            return np.array(json.loads(reply.text))
        said = assistant_text("", reply.text)[0].casefold()
        names = [option.casefold() for option in self.options]
        # "A fine answer" is no verdict, so an option must stand alone on a line, or be followed by a stop.
        verdict = (
            rf"\W*(?:(?:answer|verdict|score|rating)[\W_]+)?({'|'.join(names)})(?:\W*$|\**[.,:/](?!\d\b(?<=\.\d)))"
        )
        found = {
            match[1] for line in said.splitlines()[:1] + said.splitlines()[-1:] if (match := re.match(verdict, line))
        }
        return np.eye(len(names))[names.index(found.pop())] if len(found) == 1 else None


def _estimated_tokens(request: Request) -> int:
    return sum(len(message["content"]) for message in request.messages) // _CHARACTERS_PER_TOKEN + 1
