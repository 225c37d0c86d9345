"""An oracle, the language model that rewrites answers and suggests marks: its options, and cached, checked replies."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic
import yaml

from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import FEATURES
from robust_rlhf.flags import Count, option
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.rewards.calls import UNANSWERED, CallBudget, Caller, Reply, reason
from robust_rlhf.rewards.chat import ChatModel, LocalChatModel, Request, ServedChatModel
from robust_rlhf.text.conversation import assistant_text, final_text


@dataclass(kw_only=True)
class OracleFlags:
    oracle: str | None = option(None, "The model's name at --oracle_url, or else a chat model to load here.")
    oracle_url: str | None = option(None, "An OpenAI-compatible server.")
    oracle_api_key_variable: str | None = option(None, "The environment variable that holds that server's key.")
    oracle_concurrency: int = option(8, "Requests at once, or a local model's batch.")
    oracle_timeout: float = option(300.0, "Seconds to wait for one reply.")
    oracle_temperature: float = option(0.7, "The oracle's sampling temperature.")
    oracle_dtype: Literal["bfloat16", "float16", "float32"] | None = option(
        None, "The type of a local model's weights."
    )
    oracle_json_schema: bool = option(True, "Ask the server to hold each reply to its schema.")
    oracle_max_tokens: Count = option(1024, "The longest reply.")
    oracle_attempts: Count = option(2, "Tries at a case whose reply is cut off, malformed or refused.")

    def load_oracle(self, trust_remote_code: bool, budget: CallBudget | None = None) -> ChatModel | None:
        if not self.oracle:
            if self.oracle_url:
                raise ConfigError("--oracle_url needs the model's name at that server, in --oracle.")
            return None
        size, name = self.oracle_concurrency, self.oracle
        options: dict[str, Any] = {"temperature": self.oracle_temperature, "budget": budget or CallBudget()}
        if not self.oracle_url:
            return LocalChatModel(
                name, batch_size=size, trust_remote_code=trust_remote_code, dtype=self.oracle_dtype, **options
            )
        options |= {"api_key_variable": self.oracle_api_key_variable, "json_schema": self.oracle_json_schema}
        return ServedChatModel(self.oracle_url, name, concurrency=size, timeout=self.oracle_timeout, **options)


_SPENT = ("calls", "tokens", "cached replies")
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
    """Asks an oracle through the cache of replies in `folder`, or else in the budget's.

    Attributes:
        outcomes: for each stage, how its cases ended after their last attempt.
        spent: the calls and tokens that this run paid for, and the replies that it found in the cache.
    """

    def __init__(
        self, oracle: ChatModel, folder: Path | None, prompts: Mapping[str, str], attempts: int, max_tokens: int
    ) -> None:
        self.oracle, self.prompts, self.attempts, self.max_tokens = oracle, prompts, attempts, max_tokens
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self.spent: Counter[str] = Counter()
        self._caller = Caller(
            f"The oracle {oracle.name}", oracle.budget, oracle.answer, _said, Request.tokens, oracle.paid, folder=folder
        )

    def ask(self, stage: str, cases: Sequence[Case], form: type[Form]) -> list[Form | None]:
        """A filled form for each case, or None if every attempt failed."""
        results: list[Form | str] = ["unasked"] * len(cases)
        before, last = self.oracle.budget.spent.copy(), Reply("over the cap")
        for attempt in range(self.attempts):
            numbers = [n for n, result in enumerate(results) if isinstance(result, str) and result not in UNANSWERED]
            requests = [self._request(stage, cases[n], form, attempt) for n in numbers]
            keys = [fingerprint(self.oracle.settings, asdict(request)) for request in requests]
            for number, last in zip(numbers, self._caller.replies(requests, keys), strict=True):
                results[number] = _read(last, form)
        outcomes = Counter(result if isinstance(result, str) else "passed" for result in results)
        self.outcomes[stage].update(outcomes)
        self.spent.update({name: self.oracle.budget.spent[name] - before[name] for name in _SPENT})
        never_answered = self._caller.answered is None and last.ending != "over the cap"
        if never_answered or list(outcomes) in (["rejected"], ["too long"]):
            advice = " Lower --oracle_max_tokens, or use a longer context." * (last.ending == "too long")
            raise ConfigError(f"The oracle gave no usable reply to any `{stage}` request: {reason(last)}{advice}")
        return [None if isinstance(result, str) else result for result in results]

    def discard(self, stage: str, why: str) -> None:
        """Count a well-formed reply as failed after all."""
        self.outcomes[stage].update({"passed": -1, why: 1})

    def _request(self, stage: str, case: Case, form: type[Form], attempt: int) -> Request:
        # The user's text goes in as JSON values, so that it cannot pass for part of the instruction.
        messages = [
            {"role": "system", "content": f"{self.prompts[stage].strip()} {self.prompts['every_stage'].strip()}"},
            {"role": "user", "content": json.dumps(case, ensure_ascii=False)},
        ]
        return Request(messages, form.model_json_schema(), self.max_tokens, attempt)


def _said(reply: Reply) -> str | None:
    """None for a reply that is worth asking for again in the next run: there was none, or it is only reasoning."""
    return None if reply.ending in UNANSWERED else assistant_text("", reply.text)[0] or None


def _read(reply: Reply, form: type[Form]) -> Form | str:
    """The form, or why there is none. Reasoning, a code fence or a remark around the JSON does no harm."""
    if reply.ending != "finished":
        return reply.ending
    said = reply.text if reply.text.lstrip().startswith("{") else final_text(reply.text)
    try:
        return form.model_validate_json(said[said.find("{") : said.rfind("}") + 1])
    except pydantic.ValidationError:
        return "refused" if "{" not in said and FEATURES["refusal"]("", said) else "malformed"
