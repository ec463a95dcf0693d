"""Text to ids and back. This is the only module that runs `tokenizers`, whose 0.23 and 1.0 differ."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from marin_data._errors import DataError


class Encoder:
    """Encodes all of a text and nothing else: no truncation, padding, dropout, or special tokens of its own."""

    def __init__(self, spec_file: bytes, separators: tuple[int, ...]) -> None:
        import tokenizers

        spec = orjson.loads(spec_file.decode("utf-8-sig")) | {
            "truncation": None,
            "padding": None,
            "post_processor": None,
        }
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        for token in spec.get("added_tokens") or []:
            if token["id"] in separators:  # So that text which quotes a separator stays text.
                token["special"] = True
        kind: Any = tokenizers.Tokenizer
        self._is_compiled = hasattr(kind, "compile")
        # 1.0 keeps its threads busy only on large batches, and 0.23 takes some 100 bytes of memory for each byte.
        self.batch_bytes = 2**22 if self._is_compiled else 2**20
        try:
            self._backend = kind.from_str(orjson.dumps(spec).decode())
            if self._is_compiled:
                self._backend = self._backend.compile()
            else:
                self._backend.encode_special_tokens = True
        except Exception as error:  # 0.23 raises bare Exceptions.
            hint = " It was saved by tokenizers 1.0 or later." if spec.get("version") == "2.0" else ""
            raise DataError(
                f"tokenizers {tokenizers.__version__} cannot load this tokenizer: {error}.{hint}"
            ) from error

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        try:
            if self._is_compiled:
                encodings = self._backend.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
                return [np.from_dlpack(encoding.ids_dlpack).astype(np.uint32) for encoding in encodings]
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.uint32) for encoding in encodings]
        except Exception as error:
            raise DataError(f"the tokenizer cannot encode this text ({error})") from error

    def decode(self, ids: NDArray[np.integer]) -> str:
        return str(self._backend.decode(ids.tolist(), skip_special_tokens=False))


@lru_cache(maxsize=2)
def encoder_for(spec_file: bytes, separators: tuple[int, ...] = ()) -> Encoder:
    """A large tokenizer takes seconds to load, so a worker keeps it from one shard to the next."""
    return Encoder(spec_file, separators)
