"""The one error that a user's mistake raises."""

import importlib
from types import ModuleType


class ChatError(ValueError):
    """A conversation, file or tokenizer that cannot be used. The message says where, and what to do."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ChatError(
            f'{purpose} needs the "{extra}" extra. In a clone of the repository, run: '
            f'pip install "./packages/marin-sft[{extra}]"'
        ) from error
