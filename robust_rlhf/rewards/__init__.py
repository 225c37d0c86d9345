"""The kinds of reward, and `as_reward`, which makes any of them from a spec.

The names in __init__.pyi need torch or the OpenAI client, and are imported when they are first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
