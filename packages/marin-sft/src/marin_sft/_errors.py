"""The errors that a user's mistake raises."""

import importlib
from collections.abc import Mapping
from types import ModuleType


class ChatError(ValueError):
    """A conversation, file or tokenizer that cannot be used. The message says where, and what to do."""


class NotAChatTokenizer(ChatError):
    """A tokenizer that `prepare_tokenizer` has not prepared."""


def describe(value: object) -> str:
    """Names a value in an error, briefly and without its control characters."""
    if isinstance(value, Mapping):
        return f"an object with the keys {[str(key)[:30] for key in list(value)[:8]]}"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, str):
        return repr(value[:40]) + ("..." if len(value) > 40 else "")
    return "null" if value is None else repr(value)[:40]


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ChatError(
            f'{purpose} needs the "{extra}" extra. In a clone of the repository, run: '
            f'pip install "./packages/marin-sft[{extra}]"'
        ) from error
