"""The one path from text to token ids, to the head's input and to the reward.

Code that needs only scores imports no torch. Where the user may hand it a model after all, it calls a name of
__init__.pyi, as in `scoring.load_tokenizer(name)`, which is imported at that moment.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
