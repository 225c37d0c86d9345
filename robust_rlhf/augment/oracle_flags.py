"""An oracle as flags: the language model that writes Crome's pairs, and that suggests and names marks."""

from dataclasses import dataclass
from typing import Any, Literal

from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import Count, option
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.rewards.chat import ServedChatModel
from robust_rlhf.rewards.local_chat import ChatModel, LocalChatModel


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
