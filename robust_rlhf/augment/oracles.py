"""The language model that writes Crome's rewrites is called its oracle. Judges use the same clients."""

from robust_rlhf.rewards.chat import ServedChatModel
from robust_rlhf.rewards.local_chat import LocalChatModel

Oracle = LocalChatModel | ServedChatModel
LocalOracle = LocalChatModel
ServerOracle = ServedChatModel
