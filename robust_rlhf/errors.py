"""The errors a user can fix. The command line prints them as one message and exits 2."""


class RobustRLHFError(Exception):
    """The base of every error that this package raises on purpose. Its message names the cause and the fix.

    Examples:
        ```python
        try:
            load_pairs("missing.jsonl")
        except RobustRLHFError as error:
            print(error)
        ```
    """


class DataError(RobustRLHFError, ValueError):
    """The data cannot be read, or cannot be read without guessing."""


class AlreadyTokenizedError(DataError):
    """The rows hold token ids, which only a trainer can take."""


class ModelError(RobustRLHFError, ValueError):
    """A model or tokenizer cannot be used as given."""


class ConfigError(RobustRLHFError, ValueError):
    """Options that are invalid, alone or together."""


class RewardError(RobustRLHFError, RuntimeError):
    """The user's reward function raised an error, or gave a score that no trainer could use."""


class TrainingError(RobustRLHFError, RuntimeError):
    """Training cannot go on."""
