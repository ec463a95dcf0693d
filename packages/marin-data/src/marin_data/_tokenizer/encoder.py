"""Text to ids and back. This is the only module that runs `tokenizers`, whose 0.23 and 1.0 differ."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from marin_data._errors import DataError
from marin_data._tokenizer.identity import Json


class Encoder:
    """Encodes all of a text and nothing else: no truncation, padding, dropout, or special tokens of its own."""

    def __init__(self, spec_file: bytes, separators: tuple[int, ...]) -> None:
        spec = _bare_spec(spec_file)
        for token in spec["added_tokens"]:
            if token["id"] in separators:  # So that text which quotes a separator stays text.
                token["special"] = True
        _hide_special_tokens_from_model(spec)
        self._backend = _load(spec)
        self._is_compiled = not hasattr(self._backend, "encode_batch_fast")
        if not self._is_compiled:
            self._backend.encode_special_tokens = True
        # 1.0 keeps its threads busy only on large batches, and 0.23 takes some 100 bytes of memory for each byte.
        self.batch_bytes = 2**22 if self._is_compiled else 2**20

    def encode(self, texts: Sequence[str]) -> Iterator[NDArray[Any]]:
        """Encodes now. The arrays are made as they are taken, since that needs the GIL and encoding does not."""
        try:
            if self._is_compiled:
                encodings = self._backend.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
                return (np.from_dlpack(encoding.ids_dlpack) for encoding in encodings)
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return (np.array(encoding.ids, np.uint32) for encoding in encodings)
        except Exception as error:
            raise DataError(f"the tokenizer cannot encode this text ({error})") from error


@lru_cache(maxsize=2)
def encoder_for(spec_file: bytes, separators: tuple[int, ...]) -> Encoder:
    """A large tokenizer takes seconds to load, so a worker keeps it from one shard to the next."""
    return Encoder(spec_file, separators)


@lru_cache(maxsize=2)
def decoder_for(spec_file: bytes) -> Callable[[list[int]], str]:
    backend = _load(_bare_spec(spec_file))
    return lambda ids: backend.decode(ids, skip_special_tokens=False)


def _bare_spec(spec_file: bytes) -> Json:
    spec: Json = orjson.loads(spec_file.decode("utf-8-sig"))
    if "dropout" in spec["model"]:
        spec["model"]["dropout"] = None
    added = spec.get("added_tokens") or []
    return spec | {"truncation": None, "padding": None, "post_processor": None, "added_tokens": added}


def _hide_special_tokens_from_model(spec: Json) -> None:
    """Renames them, because a model that looks pieces up in its vocabulary would find a quoted "</s>" there."""
    model = spec["model"]
    if "merges" in model and not model.get("ignore_merges"):
        return
    vocabulary = model["vocab"]
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", []))
    needed = {piece for pair in pairs for piece in (*pair, "".join(pair))} | {model.get("unk_token")}
    for token in spec["added_tokens"]:
        number, content = token["id"], token["content"]
        if not token.get("special") or content in needed:
            continue
        token["content"] = hidden = f"<special-{number}-8c1f6e0b5d2a4793>"
        if isinstance(vocabulary, dict):
            if content in vocabulary:
                vocabulary[hidden] = vocabulary.pop(content)
        elif number < len(vocabulary):
            vocabulary[number][0] = hidden


def _load(spec: Json) -> Any:
    import tokenizers

    try:
        backend: Any = tokenizers.Tokenizer.from_str(orjson.dumps(spec).decode())
        return backend.compile() if hasattr(backend, "compile") else backend
    except Exception as error:  # 0.23 raises bare Exceptions.
        hint = " It was saved by tokenizers 1.0 or later." if spec.get("version") == "2.0" else ""
        raise DataError(f"tokenizers {tokenizers.__version__} cannot load this tokenizer: {error}.{hint}") from error
