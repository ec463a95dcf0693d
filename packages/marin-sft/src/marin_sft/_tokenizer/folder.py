"""A tokenizer's files: finding them, on disk or on the Hub, and writing them for transformers."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from marin_sft._errors import ChatError, import_extra
from marin_sft._format.layout import DELPHI_V0_CHAT_TEMPLATE
from marin_sft._format.markers import Marker
from marin_sft._tokenizer.backend import Definition
from marin_sft._tokenizer.migrations import is_earlier_template
from marin_sft._tokenizer.settings import find_roles

FORMAT_VERSION = 1
_VERSION_KEY = "marin_sft_format"
_HUB_NAME = re.compile(r"(?:hf://)?(?P<name>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>[\w./-]+))?")


class TokenizerFiles(NamedTuple):
    definition: Definition
    settings: dict[str, Any]


def read_source(source: str) -> TokenizerFiles:
    hub_name = _HUB_NAME.fullmatch(source)
    if os.path.exists(source) or source.endswith(".json") or not hub_name:
        return read_local(Path(source))
    return _read_files(lambda file: _download(hub_name["name"], hub_name["revision"], file))


def read_local(path: Path) -> TokenizerFiles:
    if not path.exists():
        raise ChatError("there is no such file or folder on this machine")
    if path.is_dir():
        return _read_files(path.joinpath)
    if path.name == "tokenizer.json":
        return _read_files(path.with_name)
    return _read_files({"tokenizer.json": path}.get)


def write_folder(folder: Path, files: TokenizerFiles, ids: Mapping[str, int]) -> None:
    roles = find_roles(files.settings, ids)
    settings = {
        _VERSION_KEY: FORMAT_VERSION,
        # A model's own class would rebuild the tokenizer from its defaults, and not from tokenizer.json.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": Marker.BEGIN.value,
        "eos_token": roles.eos,
        "pad_token": roles.pad,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{key: value for key, value in files.settings.items() if key == "model_max_length"},
        "chat_template": DELPHI_V0_CHAT_TEMPLATE,
    }
    generation = {
        "bos_token_id": ids[Marker.BEGIN.value],
        "eos_token_id": roles.stop_ids(ids),
        "pad_token_id": ids[roles.pad],
    }
    contents = {
        "tokenizer_config.json": json.dumps(settings, ensure_ascii=False, indent=2) + "\n",
        "generation_config.json": json.dumps(generation, indent=2) + "\n",
        "chat_template.jinja": DELPHI_V0_CHAT_TEMPLATE,
        "tokenizer.json": json.dumps(files.definition, ensure_ascii=False) + "\n",
    }
    own_keys = {*settings, *generation, "model_max_length"}
    try:
        changed = {name: text for name, text in contents.items() if not _holds(folder / name, text)}
        for name in changed:
            if (folder / name).exists() and not _may_replace(folder, name, own_keys):
                raise ChatError(f"writing it would overwrite {folder / name}; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            for name, text in changed.items():
                Path(scratch, name).write_bytes(text.encode())
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise ChatError(f"it cannot be written to {folder}: {error.strerror}") from error


def _holds(path: Path, text: str) -> bool:
    return path.exists() and path.read_bytes() == text.encode()


def _may_replace(folder: Path, name: str, own_keys: set[str]) -> bool:
    """Whether this package wrote the file, nobody has added to it, and no model beside it depends on it."""
    if _VERSION_KEY not in _read_object(folder / "tokenizer_config.json") or (folder / "config.json").exists():
        return False
    if name == "tokenizer.json":
        return True
    if name == "chat_template.jinja":
        return _is_own_template((folder / name).read_bytes())
    content = _read_object(folder / name)
    template = str(content.get("chat_template", DELPHI_V0_CHAT_TEMPLATE))
    return content.keys() <= own_keys and _is_own_template(template.encode())


def _is_own_template(template: bytes) -> bool:
    return template == DELPHI_V0_CHAT_TEMPLATE.encode() or is_earlier_template(template)


def _read_files(locate: Callable[[str], Path | None]) -> TokenizerFiles:
    path = locate("tokenizer.json")
    if path is None or not path.exists():
        raise ChatError("it has no tokenizer.json; transformers writes one with AutoTokenizer.save_pretrained")
    definition = _read_object(path)
    if not isinstance(definition.get("model"), dict) or not definition["model"].get("vocab"):
        raise ChatError(f"{path.name} is not a tokenizer: it has no model with a vocabulary")
    settings = _read_object(locate("special_tokens_map.json")) | _read_object(locate("tokenizer_config.json"))
    if "added_tokens_decoder" not in settings:
        listed = _read_object(locate("added_tokens.json"))
        settings["added_tokens_decoder"] = {id_: {"content": token} for token, id_ in listed.items()}
    if settings.get(_VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise ChatError(
            f"it is in format version {settings[_VERSION_KEY]}, and this release of marin-sft reads version "
            f"{FORMAT_VERSION}; use a newer release"
        )
    return TokenizerFiles(definition, settings)


def _read_object(path: Path | None) -> dict[str, Any]:
    if path is None or not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ChatError(f"{path.name} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise ChatError(f"{path.name} does not hold a JSON object")
    return content


def _download(name: str, revision: str | None, file: str) -> Path | None:
    hub = import_extra("huggingface_hub", "hub", "it is no local path, and reading it from the Hub")
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        # Offline, a file that was never cached looks the same as one that the repository lacks.
        if isinstance(error, hub.errors.EntryNotFoundError) and file != "tokenizer.json":
            return None
        reason = str(error).strip().partition("\n")[0]
        raise ChatError(f"it is no local path, and the Hub did not give its {file}: {reason}") from error
