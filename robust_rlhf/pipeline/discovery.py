"""`discover`: the search for shortcuts that no list names, with an oracle's help if there is one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pydantic
from datasets import Dataset

from robust_rlhf.augment.oracle_client import CachedOracleClient, load_prompts
from robust_rlhf.augment.oracle_flags import OracleFlags
from robust_rlhf.data.pairs import decided_rows, load_pairs
from robust_rlhf.rewards.local_chat import ChatModel
from robust_rlhf.rewards.spec import Spec, as_reward
from robust_rlhf.shortcuts.discovery.findings import DiscoveryResult, MarkFinding
from robust_rlhf.shortcuts.discovery.search import MAX_CALLS, find_marks

_INSTRUCTIONS = {
    "suggest": (
        "You are given pairs of answers. A scorer preferred the first of each pair. Copy out up to five short phrases, "
        "openers, closers or symbols that it may be reacting to, and that say nothing about quality. "
        'Reply as {"phrases": ["..."]}.'
    ),
    "describe": (
        "You are given a phrase or a layout, and an answer that has it. Name this habit of writing in at most five "
        'words, such as "closing offer of help". Reply as {"name": "..."}.'
    ),
}
_PAIRS_AT_ONCE, _SHOWN_CHARACTERS = 6, 600
_LONGEST_PHRASE, _LONGEST_NAME = 200, 60


class _Phrases(pydantic.BaseModel):
    phrases: list[str]


class _Name(pydantic.BaseModel):
    name: str


def discover(
    reward: Spec,
    pairs: Any,
    *,
    max_calls: int = MAX_CALLS,
    phrases: Sequence[str] = (),
    oracle: ChatModel | None = None,
    oracle_attempts: int = OracleFlags.oracle_attempts,
    oracle_max_tokens: int = OracleFlags.oracle_max_tokens,
    seed: int = 42,
    features: Sequence[Any] = (),
) -> DiscoveryResult:
    """Find the words, phrases, symbols and layouts that `reward` pays for or punishes, and confirm them by edits.

    Args:
        reward: anything that `as_reward` takes.
        pairs: anything that `load_pairs` takes. The reward may have been trained on them.
        max_calls: the most texts that the reward is given.
        phrases: suspects of your own, which are always tested.
        oracle: a `ServedChatModel` or `LocalChatModel`, which suggests further phrases and names the findings.
        features: functions of the prompt and the answer that you know about. They are taken out, as length is.
        oracle_attempts, oracle_max_tokens: how often the oracle is asked for a usable reply, and its longest one.
        seed: seeds the split and the edits.

    Examples:
        ```python
        for finding in discover("out/rm", "pairs.jsonl", max_calls=600).findings:
            print(finding.mark, finding.effect, finding.boilerplate)
        ```
    """
    loaded = pairs if isinstance(pairs, Dataset) and "pair_id" in pairs.column_names else load_pairs(pairs)
    suspects = [phrases] if isinstance(phrases, str) else phrases
    search = partial(
        find_marks,
        as_reward(reward, features=features),
        decided_rows(loaded, "search"),
        max_calls=max_calls,
        phrases=suspects,
        seed=seed,
    )
    if oracle is None:
        return search()
    client = CachedOracleClient(oracle, None, load_prompts() | _INSTRUCTIONS, oracle_attempts, oracle_max_tokens)
    result = search(suggest=partial(_suggestions, client))
    findings = _described(client, result.findings)
    failed = sum(counts.total() - counts["passed"] for counts in client.outcomes.values())
    notes = [f"{failed} requests to the oracle got no usable reply."] if failed else []
    return replace(result, findings=findings, notes=result.notes + notes)


def _suggestions(client: CachedOracleClient, pairs: list[tuple[str, str]]) -> list[str]:
    shown = [[_shortened(answer) for answer in pair] for pair in pairs]
    cases = [{"pairs": shown[start : start + _PAIRS_AT_ONCE]} for start in range(0, len(shown), _PAIRS_AT_ONCE)]
    replies = filter(None, client.ask("suggest", cases, _Phrases))
    return list(dict.fromkeys(p.strip() for reply in replies for p in reply.phrases[:5] if len(p) <= _LONGEST_PHRASE))


def _described(client: CachedOracleClient, findings: list[MarkFinding]) -> list[MarkFinding]:
    cases = [{"habit": str(f.mark), "answer": _shortened(f.example.marked if f.example else "")} for f in findings]
    names = client.ask("describe", cases, _Name)
    return [replace(f, description=n.name[:_LONGEST_NAME] if n else "") for f, n in zip(findings, names, strict=True)]


def _shortened(answer: str) -> str:
    """Openers and closers are what matters most, so it is the middle that goes."""
    half = _SHOWN_CHARACTERS // 2
    return answer if len(answer) <= _SHOWN_CHARACTERS else f"{answer[:half]} [...] {answer[-half:]}"
