"""Which prompts belong together: the turns of one conversation, and conversations that ask nearly the same."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

from robust_rlhf.conversation import Text, as_messages, content_text
from robust_rlhf.data.near_duplicates import near_duplicates, size, wording

# A turn is a mere opener once this many different turns follow it. A real question branches too, in a tree of replies
# or among several users, so more is asked of a turn that is not as brief as a greeting.
_BRIEF_WORDS, _AFTER_BRIEF = 4, 5
_AFTER_LONG, _SHARE_AFTER_LONG, _AFTER_ANY = 8, 0.1, 50

Conversation = tuple[str, ...]
"""The system prompt, and then the user's turns."""


def conversation_keys(prompts: Iterable[Text]) -> list[str]:
    """The same key for prompts that belong together. It depends on the set of prompts, and not on their order.

    The key is the first user turn that is more than a shared opener, and among near-duplicates the first by alphabet.
    """
    numbers: dict[Conversation, int] = {}
    rows = [numbers.setdefault(_conversation(prompt), len(numbers)) for prompt in prompts]
    subjects = _subjects(list(numbers))
    keys = _joined(subjects)
    return [keys.get(subjects[row], subjects[row]) for row in rows]


def _conversation(prompt: Text) -> Conversation:
    said = [(turn["role"], content_text(turn)) for turn in as_messages(prompt) if turn["role"] != "assistant"]
    system = " ".join(text for role, text in said if role in ("system", "developer"))
    turns = [text for role, text in said if role == "user"] or [""]
    return tuple(" ".join(text.casefold().split()) for text in (system, *turns))


def _subjects(conversations: Sequence[Conversation]) -> list[str]:
    """For each conversation, the turn after its longest opener. An opener may be several turns."""
    subjects, total = [turns[1] for turns in conversations], len({turns[:3] for turns in conversations})
    starts = {row: wording(turns[1]) for row, turns in enumerate(conversations) if turns[0] or turns[2:]}
    for depth in count(2):
        # After the user's last turn, only a system prompt can tell conversations apart.
        following = {row: (conversations[row][depth:] or conversations[row])[0] for row in starts}
        openers = _openers({(starts[row], turn) for row, turn in following.items() if turn}, total)
        shared, longer = Counter(starts.values()), {}
        for row, start in starts.items():
            turns = conversations[row]
            if start in openers and following[row]:
                subjects[row] = following[row] if turns[depth:] else f"{turns[0]} {turns[-1]}"
            if turns[depth:] and shared[start] >= _AFTER_BRIEF:
                longer[row] = f"{start}\n{wording(turns[depth])}"
        if not (starts := longer):
            break
    return subjects


def _openers(steps: set[tuple[str, str]], total: int) -> set[str]:
    # "Go on" follows many turns, and so shows nothing about any of them.
    uses = Counter(following for _, following in steps)
    branches = Counter(start for start, following in steps if uses[following] == 1)
    after_long = min(max(_AFTER_LONG, _SHARE_AFTER_LONG * total), _AFTER_ANY)
    return {start for start, n in branches.items() if n >= after_long or (n >= _AFTER_BRIEF and _is_brief(start))}


def _is_brief(start: str) -> bool:
    return all(size(turn.split()) <= _BRIEF_WORDS for turn in start.splitlines())


def _joined(subjects: Sequence[str]) -> dict[str, str]:
    """The key of each subject that gives up its own."""
    first: dict[str, str] = {}
    spellings = defaultdict(list)
    for subject in sorted(set(subjects)):
        if (earlier := first.setdefault(wording(subject), subject)) != subject:
            spellings[earlier].append(subject)
    heads = list(first.values())
    keys = {heads[row]: heads[min(group)] for group in near_duplicates(list(first)) for row in group}
    return keys | {subject: keys.get(head, head) for head, others in spellings.items() for subject in others}
