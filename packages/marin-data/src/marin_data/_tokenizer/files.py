"""A tokenizer's files, and what can be learnt from them without running it."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from marin_data._errors import DataError, NoEosError
from marin_data._hashing import hash_json
from marin_data._storage import filesystem, reaching, scheme_of
from marin_data._tokenizer.identity import Json, describe_difference, identify_parts, is_byte_level, keeps_every_byte

SPEC_FILE = "tokenizer.json"
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
TOKENIZER_FILES = (SPEC_FILE, *_SETTINGS_FILES, "chat_template.jinja")
_USUAL_NAMES = {
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    "bos": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>"),
}
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")


class Tokenizer:
    def __init__(self, location: str, files: dict[str, bytes]) -> None:
        self.location, self.files = location, files
        self.spec = self._parse(SPEC_FILE)
        try:
            self.parts = identify_parts(self.spec)
            vocabulary = self.spec["model"]["vocab"]
            if isinstance(vocabulary, list):
                vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
            self._vocabulary: dict[str, int] = vocabulary
            self._added: dict[str, Json] = {token["content"]: token for token in self.spec.get("added_tokens") or []}
            self.vocab_size: int = 1 + max([*vocabulary.values(), *(token["id"] for token in self._added.values())])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{location} is not a tokenizer.json that the tokenizers library wrote.") from error
        self.identity = hash_json({name: part["hash"] for name, part in self.parts.items()})
        self.dtype = "uint16" if self.vocab_size <= 2**16 else "uint32"

    @classmethod
    def load(cls, location: str) -> "Tokenizer":
        """Reads a tokenizer.json, a folder that holds one, or a Hub repository (`name` or `name@revision`)."""
        hub_name = _hub_name(location)
        read = _hub_reader(*hub_name.groups()) if hub_name else _folder_reader(location)
        if (spec := read(SPEC_FILE)) is None:
            raise DataError(f"There is no {SPEC_FILE} at {location}. Give the file, its folder, or a Hub name.")
        others = {name: content for name in TOKENIZER_FILES[1:] if (content := read(name)) is not None}
        return cls(location, {SPEC_FILE: spec, **others})

    def record(self) -> Json:
        """What a manifest keeps."""
        files = {name: xxhash.xxh3_128_hexdigest(content) for name, content in self.files.items()}
        return {"identity": self.identity, "vocab_size": self.vocab_size, "parts": self.parts, "files": files}

    def separator(self, role: Literal["bos", "eos"], token: str | None) -> int:
        """The id of `token`, or else of the token that the tokenizer's files give this role."""
        if token is None:
            token = self._declared(role)
        if token in self._added:
            return int(self._added[token]["id"])
        if token in self._vocabulary:
            return self._vocabulary[token]
        problem = f"does not say which token is its {role.upper()}" if token is None else f'has no token "{token}"'
        examples = f" (it has {', '.join(list(self._added)[:6])})" if self._added else ""
        finding = f"The tokenizer {self.location} {problem}. Set {role}_token to one of its tokens{examples}"
        raise NoEosError(finding) if role == "eos" else DataError(f"{finding}, or set `add_bos=False`.")

    @cached_property
    def token_bytes(self) -> NDArray[np.int32]:
        """How many bytes of UTF-8 each id spells. Special tokens spell none."""
        model = self.spec["model"]
        sizes = np.zeros(self.vocab_size, np.int32)
        size_of = len if is_byte_level(self.spec) else lambda token: _piece_bytes(token, model)
        sizes[list(self._vocabulary.values())] = [size_of(token) for token in self._vocabulary]
        for content, token in self._added.items():
            sizes[token["id"]] = 0 if token.get("special") else len(content.encode())
        return sizes

    def spells_text_exactly(self, separators: Iterable[int | None]) -> bool:
        """Whether the `token_bytes` of any document, with these separators, add up to the size of its text."""
        special = {token["id"] for token in self._added.values() if token.get("special")}
        return special.issuperset(set(separators) - {None}) and keeps_every_byte(self.spec)

    def _declared(self, role: str) -> str | None:
        for name in _SETTINGS_FILES:
            if name in self.files and (token := self._parse(name).get(f"{role}_token")):
                return str(token["content"] if isinstance(token, dict) else token)
        usual = [token for token in _USUAL_NAMES[role] if token in self._added]
        return usual[0] if len(usual) == 1 else None

    def _parse(self, name: str) -> Json:
        try:
            return dict(json.loads(self.files[name].decode("utf-8-sig")))
        except (TypeError, ValueError) as error:
            raise DataError(f"The {name} of {self.location} is not a JSON object: {error}") from error


def vocabulary_size(tokenizer: str | os.PathLike[str]) -> int:
    """One more than the largest id of a tokenizer: a tokenizer.json or its folder, local or remote, or a Hub name."""
    return Tokenizer.load(os.fspath(tokenizer)).vocab_size


def require_one_tokenizer(parts: Mapping[str, Any]) -> None:
    """Takes each source's `Tokenizer.parts`."""
    first, *others = sorted(parts)
    for name in others:
        if difference := describe_difference(parts[first], parts[name]):
            raise DataError(
                f'Sources "{first}" and "{name}" use different tokenizers: {difference}. '
                "Tokenize both with one tokenizer."
            )


def _hub_name(location: str) -> re.Match[str] | None:
    is_path = scheme_of(location) != "file" or os.path.exists(location) or location.endswith(".json")
    return None if is_path else _HUB_NAME.fullmatch(location)


def _piece_bytes(token: str, model: Json) -> int:
    if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return 1
    if prefix := model.get("continuing_subword_prefix"):
        token = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
    if suffix := model.get("end_of_word_suffix"):
        token = token.replace(suffix, " ")
    return len(token.replace("▁", " ").encode())


def _folder_reader(location: str) -> Callable[[str], bytes | None]:
    fs, path = filesystem(location)
    with reaching(location):
        is_file = path.endswith(".json") or (scheme_of(location) == "file" and fs.isfile(path))
    folder, spec_name = posixpath.split(path) if is_file else (path.rstrip("/"), SPEC_FILE)
    # Beside a file of another name, the others may belong to another tokenizer.
    paths = {name: f"{folder}/{name}" for name in TOKENIZER_FILES} if spec_name == SPEC_FILE else {SPEC_FILE: path}

    def read(name: str) -> bytes | None:
        with reaching(location):
            try:
                return bytes(fs.cat_file(paths[name])) if name in paths else None
            except FileNotFoundError:
                return None

    return read


def _hub_reader(repository: str, revision: Any) -> Callable[[str], bytes | None]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def read(name: str) -> bytes | None:
        try:
            return Path(hf_hub_download(repository, name, revision=revision)).read_bytes()
        except Exception as error:  # The Hub's client raises errors of its HTTP library too.
            if name != SPEC_FILE and isinstance(error, EntryNotFoundError):
                return None
            reason = str(error).strip().partition("\n")[0]
            raise DataError(
                f'The tokenizer "{repository}" is not a file or a folder here, and the Hub gave no {name}: {reason}'
            ) from error

    return read
