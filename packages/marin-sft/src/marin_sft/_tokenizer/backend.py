"""The only module that calls `tokenizers`, whose interface changed at version 1.0."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from marin_sft._errors import ChatError

Definition = dict[str, Any]  # The content of a tokenizer.json.


class Tokenizer:
    """Adds no tokens of its own. It reads a special token in text as text, unless `match_special` is set."""

    def __init__(self, definition: Definition, *, match_special: bool = False) -> None:
        import tokenizers

        try:
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps({**definition, "truncation": None, "padding": None}))
            options = {"add_special_tokens": False}
            if hasattr(loaded, "compile"):
                loaded = loaded.compile()
                options["encode_special_tokens"] = not match_special
            else:
                loaded.encode_special_tokens = not match_special
        except Exception as error:  # Before 1.0, tokenizers raises nothing more specific.
            raise ChatError(f"tokenizers {tokenizers.__version__} cannot load it: {error}") from error
        self._encode = partial(loaded.encode, **options)
        self.decode: Callable[[list[int]], str] = partial(loaded.decode, skip_special_tokens=False)
        self.id_of: Callable[[str], int | None] = loaded.token_to_id
        self.vocabulary: Callable[[], dict[str, int]] = loaded.get_vocab

    def encode(self, text: str) -> list[int]:
        try:
            ids: list[int] = self._encode(text).ids
        except Exception as error:
            raise ChatError(f"the tokenizer cannot encode {text[:40]!r}: {error}") from error
        return ids
