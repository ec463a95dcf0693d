"""A tokenizer with one id for each byte, the end-of-text token and Delphi's chat markers."""

import json
from dataclasses import dataclass
from typing import Any

from marin_steps import ArtifactStep

from experiments.files import open_file

END_OF_TEXT = "<|end_of_text|>"
SPECIAL_TOKENS = (
    END_OF_TEXT,
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<|start_think|>",
    "<|end_think|>",
    "<|tool_call|>",
    "<|tool_call_end|>",
    "<|tool_result|>",
    "<|tool_result_end|>",
)
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)


@dataclass(frozen=True)
class ByteTokenizer:
    folder: str
    special_tokens: tuple[str, ...] = SPECIAL_TOKENS


def byte_tokenizer_step() -> ArtifactStep[None]:
    return ArtifactStep(
        name="tokenizers/bytes",
        version="1",
        run=write_byte_tokenizer,
        build_config=lambda ctx: ByteTokenizer(ctx.output_path),
    )


def write_byte_tokenizer(config: ByteTokenizer) -> None:
    files = {
        "tokenizer.json": _definition(config.special_tokens),
        "tokenizer_config.json": {"eos_token": END_OF_TEXT},
    }
    for name, content in files.items():
        with open_file(f"{config.folder}/{name}", "wt") as file:
            json.dump(content, file, indent=1)


def _definition(special_tokens: tuple[str, ...]) -> dict[str, Any]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id_, "content": text, **flags} for id_, text in enumerate(special_tokens, 256)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": _byte_vocabulary(), "merges": []},
    }


def _byte_vocabulary() -> dict[str, int]:
    # `ByteLevel` spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 up.
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
