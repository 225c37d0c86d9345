"""Asking an oracle for structured replies: each is paid for once, checked, and retried or counted if it fails."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from robust_rlhf.augment.oracles import Oracle
from robust_rlhf.conversation import assistant_text, final_text
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import FEATURES
from robust_rlhf.progress import track
from robust_rlhf.rewards.chat import UNANSWERED, Reply, Request
from robust_rlhf.rewards.replies import reply_cache
from robust_rlhf.storage import fingerprint

_FIRST_REPLIES = 8
PROMPTS_FILE = Path(__file__).with_name("prompts.yaml")

Form = TypeVar("Form", bound=pydantic.BaseModel)
Case = Mapping[str, Any]


class ReplyForm(pydantic.BaseModel):
    # Strict servers want closed schemas, and a reply with a key too many is still of use.
    model_config = pydantic.ConfigDict(json_schema_extra={"additionalProperties": False})


def load_prompts(own: str | Path | None = None) -> dict[str, str]:
    """The instruction of each stage. The YAML file `own` replaces those that it names."""
    prompts = yaml.safe_load(PROMPTS_FILE.read_bytes())
    try:
        given = pydantic.TypeAdapter(dict[str, str]).validate_python(
            yaml.safe_load(Path(own).read_bytes()) if own else {}
        )
    except (yaml.YAMLError, pydantic.ValidationError) as error:
        raise ConfigError(f"{own} must be YAML that maps stages to instructions: {error}") from error
    given = {stage.strip().casefold(): text for stage, text in given.items()}
    if unknown := given.keys() - prompts.keys():
        raise ConfigError(f"{own} names {sorted(unknown)}, and the stages are {list(prompts)}.")
    return prompts | given


class CachedOracleClient:
    """Asks an oracle through the cache of replies in `folder`.

    Attributes:
        outcomes: for each stage, how its cases ended after their last attempt.
        spent: the calls and tokens that this run paid for, and the replies that it found in the cache.
    """

    def __init__(
        self, oracle: Oracle, folder: Path, prompts: Mapping[str, str], attempts: int, max_tokens: int
    ) -> None:
        self.oracle, self.folder, self.prompts = oracle, folder, prompts
        self.attempts, self.max_tokens = attempts, max_tokens
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self.spent: Counter[str] = Counter()

    def ask(self, stage: str, cases: Sequence[Case], form: type[Form]) -> list[Form | None]:
        """A filled form for each case, or None if every attempt failed."""
        results: list[Form | str] = ["unasked"] * len(cases)
        for attempt in range(self.attempts):
            numbers = [n for n, result in enumerate(results) if isinstance(result, str) and result not in UNANSWERED]
            requests = [self._request(stage, cases[n], form, attempt) for n in numbers]
            for number, reply in zip(numbers, self._replies(stage, requests), strict=True):
                results[number] = _read(reply, form)
        self.outcomes[stage].update(result if isinstance(result, str) else "passed" for result in results)
        if results and all(result == "rejected" for result in results):
            raise ConfigError(
                f"The oracle rejected every `{stage}` request. If it cannot hold replies to a schema, pass "
                "--no_oracle_json_schema; if the requests outgrow its context, lower --oracle_max_tokens."
            )
        return [None if isinstance(result, str) else result for result in results]

    def discard(self, stage: str, reason: str) -> None:
        """Count a well-formed reply as failed after all."""
        self.outcomes[stage].update({"passed": -1, reason: 1})

    def _request(self, stage: str, case: Case, form: type[Form], attempt: int) -> Request:
        # The user's text goes in as JSON values, so that it cannot pass for part of the instruction.
        messages = [
            {"role": "system", "content": f"{self.prompts[stage].strip()} {self.prompts['every_stage'].strip()}"},
            {"role": "user", "content": json.dumps(case, ensure_ascii=False)},
        ]
        return Request(messages, form.model_json_schema(), self.max_tokens, attempt)

    def _replies(self, stage: str, requests: Sequence[Request]) -> list[Reply]:
        keys = [fingerprint(self.oracle.settings, asdict(request)) for request in requests]
        with reply_cache(self.folder) as cache:
            replies = cache.get(keys)
            self.spent["cached replies"] += len(replies)
            new = list(
                {key: request for key, request in zip(keys, requests, strict=True) if key not in replies}.items()
            )
            answered = self.oracle.answer([request for _, request in new])
            for count, (_, (number, reply)) in enumerate(zip(track(new, f"Oracle: {stage}"), answered, strict=True), 1):
                replies[new[number][0]] = reply
                if reply.ending not in UNANSWERED:
                    cache.add(new[number][0], reply)
                    self.spent.update(
                        {"calls": 1, "prompt tokens": reply.prompt_tokens, "reply tokens": reply.reply_tokens}
                    )
                if count == _FIRST_REPLIES and all(map(_is_only_reasoning, replies.values())):
                    raise ConfigError(
                        f"The oracle's first {count} replies were empty. A model that reasons first may have spent "
                        "all its tokens on that: raise --oracle_max_tokens."
                    )
        return [replies[key] for key in keys]


def _is_only_reasoning(reply: Reply) -> bool:
    return reply.ending in ("finished", "cut off") and not assistant_text("", reply.text)[0]


def _read(reply: Reply, form: type[Form]) -> Form | str:
    """The form, or why there is none. Reasoning, a code fence or a remark around the JSON does no harm."""
    if reply.ending != "finished":
        return reply.ending
    said = reply.text if reply.text.lstrip().startswith("{") else final_text(reply.text)
    try:
        return form.model_validate_json(said[said.find("{") : said.rfind("}") + 1])
    except pydantic.ValidationError:
        return "refused" if "{" not in said and FEATURES["refusal"]("", said) else "malformed"
