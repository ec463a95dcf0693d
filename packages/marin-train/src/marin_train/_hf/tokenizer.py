"""The tokenizer that goes with an export, set up so that transformers 4 and 5 both give the ids of training."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_train._errors import TrainError
from marin_train._hf.folder import HfFolder, as_json, open_folder
from marin_train._hf.record import checked
from marin_train._storage import Location, filesystem

logger = logging.getLogger(__name__)

Json = dict[str, Any]

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_AS_IT_IS = "PreTrainedTokenizerFast"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# In transformers 5 a model's own class takes only the vocabulary from tokenizer.json, and builds these steps itself.
_STEPS_OF_CLASS = {"GPT2Tokenizer": ["ByteLevel/words"], "Qwen2Tokenizer": ["NFC", f"Split/{_QWEN_WORDS}", "ByteLevel"]}


@dataclass(frozen=True)
class ExportedTokenizer:
    files: dict[str, bytes]
    originals: dict[str, bytes]
    config: Json
    """For config.json: the class, and the special ids. `eos_token_id` lists every stop id."""


def export_tokenizer(
    source: Location,
    vocab_size: int,
    eos_id: int | None,
    add_bos: bool | None,
    context_length: int | None,
    in_place: bool,
) -> ExportedTokenizer:
    """A tokenizer that is `in_place`, in the export's own folder, may have been edited there on purpose."""
    with open_folder(source) as unchecked:
        folder = unchecked if in_place else checked(unchecked)
        folder.require("tokenizer.json")
        originals = {name: path.read_bytes() for name in TOKENIZER_FILES if (path := folder.find(name))}
        spec, declared = folder.json("tokenizer.json"), folder.json("tokenizer_config.json")
        roles_file, model_stops = folder.json("special_tokens_map.json"), _stop_ids_of_model(folder)
    ids = _ids(spec, declared, folder.name)
    if (needed := max(ids.values(), default=0) + 1) > vocab_size:
        raise TrainError(
            f"The tokenizer {folder.name} has {needed} ids and the model has {vocab_size}. "
            "Use the tokenizer that the model was trained with, or call grow_vocabulary first."
        )
    token_of = {number: token for token, number in ids.items()}
    roles = {role: _content(declared.get(role) or roles_file.get(role)) for role in _ROLES}
    roles = {role: token for role, token in roles.items() if token in ids}  # transformers would add the others.

    trained = _cache_settings(source)
    usual = [ids[token] for token in _END_OF_TEXT if token in ids]
    template = originals.get("chat_template.jinja", b"").decode() + str(declared.get("chat_template", ""))
    ends = [eos_id, trained.get("eos_id"), ids.get(roles.get("eos_token")), *model_stops]
    stops = [number for number in ends if number is not None] or (usual if len(usual) == 1 else [])
    if stops and stops[0] in token_of:
        roles["eos_token"] = token_of[stops[0]]
    stops += [ids[marker] for marker in _END_OF_TURN if marker in template and marker in ids]

    opener = roles.get("bos_token") if declared.get("add_bos_token") else None
    if trained:  # The model has seen documents open with this token, or with none.
        opener = token_of.get(trained.get("bos_id", -1))
        roles |= {"bos_token": opener} if opener else {}
    if add_bos is not None:
        opener = roles.get("bos_token") if add_bos else None
        if add_bos and opener is None:
            raise TrainError(f"add_bos is set, but the tokenizer_config.json of {folder.name} names no bos_token.")
    new_spec = _with_opener(spec, opener, ids) if trained or opener or add_bos is not None else spec
    settings = _settings(declared, new_spec, ids, roles, keeps_class=new_spec == spec)
    settings |= {"model_max_length": context_length} if context_length else {}
    new_roles = {key: x for key, x in roles_file.items() if key not in _ROLES or _content(x) == roles.get(key)}

    files = dict(originals)
    for name, old, new in [
        ("tokenizer.json", spec, new_spec),
        ("tokenizer_config.json", declared, settings),
        ("special_tokens_map.json", roles_file, new_roles),
    ]:
        files |= {} if new == old else {name: as_json(new)}
    special = {f"{role}_id": ids.get(roles.get(role)) for role in ("bos_token", "pad_token")}
    config = special | {"eos_token_id": stops, "tokenizer_class": settings["tokenizer_class"]}
    return ExportedTokenizer(files, originals, config)


def _settings(declared: Json, spec: Json, ids: Mapping[Any, int], roles: Json, keeps_class: bool) -> Json:
    """tokenizer_config.json. With no class named, transformers would pick one by the model's type."""
    settings = {key: x for key, x in declared.items() if key not in _ROLES or _content(x) in (None, roles.get(key))}
    settings |= {role: token for role, token in roles.items() if not settings.get(role)}
    if isinstance(settings.get("extra_special_tokens"), list):  # Version 5 writes a list, and 4 fails on it.
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    steps, name = _steps(spec.get("normalizer")) + _steps(spec.get("pre_tokenizer")), declared.get("tokenizer_class")
    if any(step.endswith("/prefix") for step in steps) or "add_prefix_space" in settings:
        settings["add_prefix_space"] = any(step.endswith("/prefix") for step in steps)  # It overrides tokenizer.json.

    rebuilt = _STEPS_OF_CLASS.get(str(name).removesuffix("Fast"))
    plain = not spec["model"].get("ignore_merges") and "<|endoftext|>" in ids and not declared.get("add_bos_token")
    if keeps_class and plain and steps == rebuilt and "auto_map" not in declared:
        return settings
    if name and name not in (_AS_IT_IS, "TokenizersBackend"):
        logger.info("The export names %s, since %s might not read this tokenizer.json as it is.", _AS_IT_IS, name)
    for key in ("auto_map", "add_bos_token", "add_eos_token"):
        settings.pop(key, None)
    if not _adds_tokens(spec):  # Otherwise llama.cpp opens each text with a token, for some tokenizers.
        settings["add_bos_token"] = False
    # Version 4 would also give token_type_ids, which a model's generate() refuses.
    return settings | {"tokenizer_class": _AS_IT_IS, "model_input_names": ["input_ids", "attention_mask"]}


def _steps(part: Json | None) -> list[str]:
    """A normalizer, pre-tokenizer or post-processor in brief, with its sequences flattened."""
    if not part:
        return []
    if part["type"] == "Sequence":
        inner = part.get("normalizers") or part.get("pretokenizers") or part.get("processors") or []
        return [step for each in inner for step in _steps(each)]
    if part["type"] == "ByteLevel":
        words = "/words" if part.get("use_regex", True) else ""
        return [f"ByteLevel{words}/prefix" if part.get("add_prefix_space") else f"ByteLevel{words}"]
    if part["type"] == "Metaspace":
        return ["Metaspace" if part.get("prepend_scheme") == "never" else "Metaspace/prefix"]
    return [f"Split/{part['pattern'].get('Regex')}" if part["type"] == "Split" else part["type"]]


def _adds_tokens(spec: Json) -> bool:
    return any(not step.startswith("ByteLevel") for step in _steps(spec.get("post_processor")))


def _with_opener(spec: Json, opener: str | None, ids: Mapping[Any, int]) -> Json:
    """The tokenizer, with `opener` as the one token that it adds to a text."""
    if opener is None:
        return spec | {"post_processor": None} if _adds_tokens(spec) else spec
    first, second = (
        [{"SpecialToken": {"id": opener, "type_id": number}}, {"Sequence": {"id": text, "type_id": number}}]
        for number, text in enumerate("AB")
    )
    tokens = {opener: {"id": opener, "ids": [ids[opener]], "tokens": [opener]}}
    template = {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": tokens}
    return spec | {"post_processor": template}


def _ids(spec: Json, declared: Json, name: str) -> dict[Any, int]:
    try:
        vocab = spec["model"]["vocab"]
        ids = dict(vocab) if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}
        ids |= {token["content"]: int(number) for number, token in declared.get("added_tokens_decoder", {}).items()}
        return ids | {token["content"]: token["id"] for token in spec.get("added_tokens") or []}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise TrainError(f"The tokenizer.json of {name} is not one that the tokenizers library wrote.") from None


def _stop_ids_of_model(folder: HfFolder) -> list[int]:
    """Of the model that the tokenizer came with. config.json counts only where generation_config.json is silent."""
    for name in ("generation_config.json", "config.json"):
        if (declared := folder.json(name).get("eos_token_id")) is not None:
            return declared if isinstance(declared, list) else [declared]
    return []


def _cache_settings(source: Location) -> Json:
    """For the tokenizer inside one of marin-data's token caches, the `bos_id` and `eos_id` that it was used with."""
    if not os.fspath(source).rstrip("/").endswith("tokenizer") or os.fspath(source).startswith("hf://"):
        return {}
    fs, path = filesystem(source)
    try:
        manifest = json.loads(fs.cat_file(f"{path.rstrip('/').rpartition('/')[0]}/manifest.json"))
        return dict(manifest["settings"]) if manifest["format"] == "marin-data-cache" else {}
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
