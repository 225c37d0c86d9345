"""Asks a language model questions that have a fixed set of replies, such as Yes and No."""

import json
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from robust_rlhf.conversation import assistant_text
from robust_rlhf.rewards.calls import CallBudget, Caller
from robust_rlhf.rewards.chat import Request, ServedChatModel
from robust_rlhf.rewards.local_chat import LocalChatModel
from robust_rlhf.rewards.replies import Reply
from robust_rlhf.scoring.identity import ModelIdentity
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.storage import fingerprint

Case = Mapping[str, str]

# A tokenizer would read such as `<|im_end|>` or `[INST]` in an answer as the end of the turn.
_CONTROL_TOKEN = re.compile(r"<(?=[^\s<>]{1,40}>)|\[(?=/?[A-Z_]{3,30}\])")
_AS_JSON = ' Give it as {"verdict": "..."}, and nothing else.'
# That object or its one word, perhaps in a code fence or in bold. A reply that says more may say two things.
_VERDICT = re.compile(r'(?:```(?:json)?)?\s*(?:\{\s*"verdict"\s*:\s*)?["*]*(\w+)["*.]*\s*\}?\s*(?:```)?')


class Grader(Reward):
    """The base of judges. A served model must reply with one of the `grades`; a local one gives each a probability.

    A subclass sets `instruction`, `grades` and `probes` first. The probes are cases that any judge tells apart.

    Args:
        model: the model's name at `url`, or else a chat model to load here.
        url: an OpenAI-compatible server.
        max_tokens: the longest reply of a served model, with its reasoning. The default is the server's own.
    """

    makes_calls = True
    instruction: str
    grades: Sequence[str]
    probes: Sequence[Case]

    def __init__(
        self,
        model: str,
        url: str | None = None,
        *,
        api_key_variable: str | None = None,
        concurrency: int = 8,
        timeout: float = 60,
        retries: int = 4,
        max_tokens: int = 0,
        trust_remote_code: bool = False,
        budget: CallBudget | None = None,
    ) -> None:
        self._max_tokens, self._url = max_tokens, url
        # A server may move to another address between two jobs of one run.
        self.model_identity = model if url else fingerprint(vars(ModelIdentity.of_checkpoint(model)))
        caller = partial(Caller, f"The judge {model}", budget or CallBudget(), read=self._shares, size=Request.tokens)
        if url:
            limits: Any = {"concurrency": concurrency, "timeout": timeout, "retries": retries}
            served = ServedChatModel(url, model, temperature=0, api_key_variable=api_key_variable, **limits)
            self.caller = caller(served.answer, probes=list(map(self._request, self.probes)))
        else:
            local = LocalChatModel(model, batch_size=concurrency, trust_remote_code=trust_remote_code)
            self.caller = caller(partial(local.weigh, self.grades), paid=False)

    def grade(self, cases: Sequence[Case]) -> tuple[np.ndarray, np.ndarray]:
        """Each grade's share of the verdict, shape [cases, options] and NaN for none; and which are too long."""
        requests, count = list(map(self._request, cases)), len(self.grades)
        keys = [fingerprint(self._url, self.model_identity, asdict(request)) for request in requests]
        replies = self.caller.replies(requests, keys)
        found = [self._shares(reply) or [np.nan] * count for reply in replies]
        if self.caller.budget.dry_run:
            found = [np.eye(count)[random.Random(key).randrange(count)].tolist() for key in keys]
        return np.array(found).reshape(-1, count), np.array([reply.ending == "too long" for reply in replies], bool)

    def verify(self) -> None:
        self.caller.verify()

    def notes(self) -> list[str]:
        return self.caller.notes()

    def _request(self, case: Case) -> Request:
        # The texts go in as JSON values, so that they cannot pass for part of the instruction.
        data = _CONTROL_TOKEN.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(case, ensure_ascii=False))
        instruction = self.instruction + _AS_JSON * bool(self._url)
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": data}]
        fields = {"verdict": {"type": "string", "enum": self.grades}}
        schema = {"type": "object", "properties": fields, "required": ["verdict"], "additionalProperties": False}
        return Request(messages, schema, self._max_tokens)

    def _shares(self, reply: Reply) -> list[float] | None:
        if reply.ending != "finished":
            return None
        if not self._url:
            return json.loads(reply.text)
        said = _VERDICT.fullmatch(assistant_text("", reply.text)[0].strip().casefold())
        shares = [float(said is not None and said[1] == grade.casefold()) for grade in self.grades]
        return shares if any(shares) else None
