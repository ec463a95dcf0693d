"""Hashes of the parts of a tokenizer.json that decide the ids.

They are computed from the JSON and not through `tokenizers`, so no version of that library can move them. What it
writes differs between releases, though, so each part is first put in one spelling.
"""

import struct
from typing import Any

from marin_data._hashing import hash_json

Json = dict[str, Any]

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def identify_parts(spec: Json) -> dict[str, dict[str, str]]:
    """For each part, its hash and a few words that tell a user what it is."""
    model = spec["model"]
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # A Unigram score's last digits change when the file is saved again.
        vocabulary = [[token, struct.pack("<f", score).hex()] for token, score in vocabulary]
    merges = [pair.replace(" ", "\0") if isinstance(pair, str) else "\0".join(pair) for pair in model.get("merges", [])]
    options = {
        key: value
        for key, value in model.items()
        if key not in ("vocab", "merges", "dropout") and value is not False and value not in (None, "")
    } | {"type": _model_type(model)}
    if is_byte_level(spec):
        options["byte_level"] = True
    normalizers, pre_tokenizers = _steps(spec.get("normalizer")), _pre_tokenizers(spec)
    added = sorted(_added_token(token) for token in spec.get("added_tokens") or [])
    parts = {
        "vocabularies": (vocabulary, f"{len(vocabulary):,} tokens"),
        "merges": (merges, f"{len(merges):,} merges"),
        "models": (options, " ".join(f"{key}={value}" for key, value in sorted(options.items()))),
        "normalizers": (normalizers, _names(normalizers)),
        "pre-tokenizers": (pre_tokenizers, _names(pre_tokenizers)),
        "added tokens": (added, f"{len(added):,} added"),
    }
    return {name: {"hash": hash_json(value), "summary": summary} for name, (value, summary) in parts.items()}


def describe_difference(one: dict[str, dict[str, str]], other: dict[str, dict[str, str]]) -> str | None:
    differences = []
    for name, part in one.items():
        if part["hash"] != other[name]["hash"]:
            summaries = part["summary"], other[name]["summary"]
            shown = f"{summaries[0]} in each" if summaries[0] == summaries[1] else ", ".join(summaries)
            differences.append(f"their {name} differ ({shown})")
    return "; ".join(differences) or None


def is_byte_level(spec: Json) -> bool:
    steps = _steps(spec.get("pre_tokenizer"))
    return bool(spec["model"].get("byte_level")) or any(step["type"] == "ByteLevel" for step in steps)


def keeps_every_byte(spec: Json) -> bool:
    """Whether a tokenizer is byte-level, and neither adds to the text, nor changes or drops any of it."""
    model = spec["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if not is_byte_level(spec) or _model_type(model) != "BPE" or has_affixes or _steps(spec.get("normalizer")):
        return False
    only_splits = all(
        step["type"] in ("Split", "Digits", "Punctuation") and step.get("behavior") != "Removed"
        for step in _pre_tokenizers(spec)
    )
    in_text = [token for token in spec.get("added_tokens") or [] if not token.get("special")]
    strips_spaces = any(token.get("lstrip") or token.get("rstrip") for token in in_text)
    has_all_bytes = sum(len(token) == 1 for token in model["vocab"]) >= 256
    return only_splits and has_all_bytes and not strips_spaces


def _model_type(model: Json) -> str:
    """Early files leave the type out."""
    if "type" in model:
        return str(model["type"])
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "BPE" if "merges" in model else "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"


def _added_token(token: Json) -> list[Any]:
    # Special tokens are never matched in a document's text, so the rules for matching them decide nothing.
    rules = ["special"] if token.get("special") else ["single_word", "lstrip", "rstrip", "normalized", "control"]
    return [token["id"], token["content"], [rule for rule in rules if token.get(rule)]]


def _steps(component: Json | None) -> list[Json]:
    if component is None:
        return []
    if component["type"] == "Sequence":
        members = component.get("normalizers") or component.get("pretokenizers") or []
        return [step for member in members for step in _steps(member)]
    step = {key: value for key, value in component.items() if value is not None}
    if isinstance(regex := step.get("pattern", {}).get("Regex"), dict):
        step["pattern"] = {"Regex": regex["pattern"]}
    return [{"behavior": "Isolated", "invert": False} | step if step["type"] == "Split" else step]


def _pre_tokenizers(spec: Json) -> list[Json]:
    """As `tokenizers` 1.0 writes them: it takes ByteLevel and Metaspace apart into simpler steps."""
    steps = _steps(spec.get("piece_normalizer"))
    for step in _steps(spec.get("pre_tokenizer")):
        if step["type"] == "ByteLevel":
            if step.get("add_prefix_space", True):
                steps.append({"type": "PrefixSpace"})
            if step.get("use_regex", True):
                steps += _steps({"type": "Split", "pattern": {"Regex": _GPT2_PATTERN}})
        elif step["type"] == "Metaspace":
            mark = step["replacement"]
            prepend = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            whitespace = "only_space"
            if steps == [{"type": "WhitespaceSplit"}] and prepend == "always" and step.get("split", True):
                steps, whitespace = [], "any_unicode"
            steps.append({"type": "Metaspace", "replacement": mark, "prepend": prepend, "whitespace_match": whitespace})
            if step.get("split", True):
                steps += _steps({"type": "Split", "pattern": {"String": mark}, "behavior": "MergedWithNext"})
        else:
            steps.append(step)
    return steps


def _names(steps: list[Json]) -> str:
    return "+".join(step["type"] for step in steps) or "none"
