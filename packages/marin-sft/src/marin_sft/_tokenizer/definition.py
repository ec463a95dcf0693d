"""Pure edits to the content of a tokenizer.json."""

import re
from collections.abc import Mapping
from typing import Any

from marin_sft._format.markers import Marker
from marin_sft._tokenizer.backend import Definition

Component = dict[str, Any]

_SEQUENCE_KEYS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
# Each marker's id in Delphi's tokenizer, and the number of the Llama 3.1 slot that has that id.
_LLAMA_3_SLOTS = {
    Marker.THINK: (128002, 0),
    Marker.THINK_END: (128003, 1),
    Marker.CALL: (128005, 2),
    Marker.CALL_END: (128011, 3),
    Marker.RESULT: (128012, 4),
    Marker.RESULT_END: (128013, 5),
}
_RESERVED = re.compile(r"<\|reserved_special_token_\d+\|>")
_SPECIAL = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
# A pre-tokenizer sees each stretch of text between special tokens alone, so \A matches just after a marker.
_KEEP_BLANK_LINE = {"type": "Split", "pattern": {"Regex": r"\A\n\n"}, "behavior": "Isolated", "invert": False}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# Fields that version 2.0 may leave out, and version 1.0 requires.
_DEFAULTS: dict[str | None, Component] = {
    "ByteLevel": _BYTE_LEVEL,
    "Digits": {"individual_digits": False},
    "Split": {"behavior": "Isolated", "invert": False},
}


def with_markers(definition: Definition, ids: Mapping[str, int]) -> Definition:
    """Makes each marker a special token: at the id that it has, in its reserved slot, or after the last id."""
    added = {ids[token["content"]]: token for token in definition.get("added_tokens", [])}
    vocabulary = definition["model"]["vocab"]
    next_id = max(ids.values()) + 1
    for marker in Marker:
        if marker.value in ids:
            id_ = ids[marker.value]
        elif slot := _reserved_slot(marker, added):
            id_ = ids[slot]
            if slot in vocabulary:
                vocabulary = {marker.value if token == slot else token: value for token, value in vocabulary.items()}
        else:
            id_, next_id = next_id, next_id + 1
        added[id_] = {"id": id_, "content": marker.value, **_SPECIAL}
    return {
        **definition,
        "truncation": None,
        "padding": None,
        "added_tokens": [{**token, "id": id_} for id_, token in sorted(added.items())],
        "model": {**definition["model"], "vocab": vocabulary},
    }


def with_exact_turns(definition: Definition) -> Definition:
    """Makes a whole conversation tokenize as its prompts and replies do one by one, and decode to itself.

    Two habits of tokenizers stand in the way: adding a space after every special token, and merging the newlines
    that end a prompt with the start of the reply.
    """
    normalizers, splitters = _components(definition, "normalizer"), _components(definition, "pre_tokenizer")
    prefixes = [step["prepend"] for step in normalizers if step["type"] == "Prepend"]
    prefixes += [" " for step in splitters if step["type"] == "ByteLevel" and step.get("add_prefix_space")]
    splitters = [_metaspace(prefix, "first") for prefix in prefixes] + list(map(_prefix_at_start_only, splitters))
    if _KEEP_BLANK_LINE not in splitters and _merges_newlines(definition):
        # tokenizers 1.0 reads a Metaspace only in first place.
        splitters.insert(1 if splitters and splitters[0]["type"] == "Metaspace" else 0, _KEEP_BLANK_LINE)
    # transformers finds its assistant mask by offsets, and finds none for a reply whose first space was trimmed.
    processors = _components(definition, "post_processor")
    return _with_components(
        definition,
        normalizer=[step for step in normalizers if step["type"] != "Prepend"],
        pre_tokenizer=splitters,
        post_processor=[{**step, "trim_offsets": False} if "trim_offsets" in step else step for step in processors],
    )


def for_text_after_a_marker(definition: Definition) -> Definition:
    """The tokenizer as it acts in the middle of a text, where no space is added in front, or taken off again."""

    def never_prefix(step: Component) -> Component:
        return _with_prepend_scheme(step, "never") if step["type"] == "Metaspace" else step

    return _with_components(
        definition,
        pre_tokenizer=list(map(never_prefix, _components(definition, "pre_tokenizer"))),
        decoder=[never_prefix(step) for step in _components(definition, "decoder") if step["type"] != "Strip"],
    )


def in_version_1(definition: Definition) -> Definition:
    """tokenizers 1.0 saves a layout of its own, numbered 2.0, which transformers cannot read."""
    if definition.get("version") != "2.0":
        return definition
    old = {key: _spelt_out(definition.get(key)) for key in _SEQUENCE_KEYS}
    model = {key: value for key, value in definition["model"].items() if key != "byte_level"}
    added = [{key: token[key] for key in ("id", "content", *_SPECIAL)} for token in definition.get("added_tokens", [])]
    splitters = _components(old, "pre_tokenizer")
    if spaces := definition.get("piece_normalizer"):
        splitters.insert(0, _metaspace(spaces.get("replacement", " "), spaces.get("prepend", "always")))
    if definition["model"].get("byte_level"):
        splitters.append(_BYTE_LEVEL)
    return _with_components(
        {"version": "1.0", "added_tokens": added, **old, "model": model},
        pre_tokenizer=splitters,
        post_processor=[_named_template(step, added) for step in _components(old, "post_processor")],
    )


def _components(definition: Definition, stage: str) -> list[Component]:
    component = definition.get(stage)
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for child in component[_SEQUENCE_KEYS[stage]] for step in _components({stage: child}, stage)]


def _with_components(definition: Definition, **stages: list[Component]) -> Definition:
    edited = dict(definition)
    for stage, steps in stages.items():
        if steps != _components(definition, stage):
            sequence = {"type": "Sequence", _SEQUENCE_KEYS[stage]: steps}
            edited[stage] = sequence if len(steps) > 1 else next(iter(steps), None)
    return edited


def _reserved_slot(marker: Marker, added: Mapping[int, Component]) -> str | None:
    if marker not in _LLAMA_3_SLOTS:
        return None
    id_, number = _LLAMA_3_SLOTS[marker]
    # Llama 3.0 numbers its slots differently from 3.1, so the id comes before the name.
    if id_ in added and _RESERVED.fullmatch(added[id_]["content"]):
        return str(added[id_]["content"])
    name = f"<|reserved_special_token_{number}|>"
    return name if any(token["content"] == name for token in added.values()) else None


def _metaspace(replacement: str, prepend_scheme: str) -> Component:
    return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": prepend_scheme, "split": False}


def _with_prepend_scheme(metaspace: Component, scheme: str) -> Component:
    return {key: value for key, value in metaspace.items() if key != "add_prefix_space"} | {"prepend_scheme": scheme}


def _prefix_at_start_only(step: Component) -> Component:
    if step["type"] == "ByteLevel":
        return {**step, "add_prefix_space": False}
    if step["type"] == "Metaspace" and step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never":
        return _with_prepend_scheme(step, "first")
    return step


def _merges_newlines(definition: Definition) -> bool:
    vocabulary = definition["model"]["vocab"]
    tokens = vocabulary if isinstance(vocabulary, dict) else (token for token, _score in vocabulary)
    # A byte-level vocabulary spells the newline as Ċ.
    return any(len(token) > 1 and ("\n" in token or "Ċ" in token) for token in tokens)


def _spelt_out(value: Any) -> Any:
    """A component of version 2.0, with its patterns as plain strings and its defaults written in."""
    if isinstance(value, list):
        return list(map(_spelt_out, value))
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("Regex"), dict):
        return {"Regex": value["Regex"]["pattern"]}
    return _DEFAULTS.get(value.get("type"), {}) | {key: _spelt_out(child) for key, child in value.items()}


def _named_template(template: Component, added: list[Component]) -> Component:
    """Version 2.0 lists the ids that a template adds, where version 1.0 names them."""
    names = {token["id"]: token["content"] for token in added}
    named: Component = {"type": "TemplateProcessing", "single": [], "pair": [], "special_tokens": {}}
    for form in ("single", "pair"):
        for item in template[form]:
            type_id = item.get("type_id", 0)
            if "seq" in item:
                named[form].append({"Sequence": {"id": item["seq"], "type_id": type_id}})
            for id_ in item.get("ids", ()):
                name = names.get(id_, str(id_))
                named[form].append({"SpecialToken": {"id": name, "type_id": type_id}})
                named["special_tokens"][name] = {"id": name, "ids": [id_], "tokens": [name]}
    return named
