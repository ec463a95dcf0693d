"""Tool-calling conversations, made by filling templates with the installed packages' docstrings."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import fsspec
from marin_steps import ArtifactStep

from experiments.offline.installed_text import PACKAGES, installed_text_step

_QUESTIONS = ("What does {} do?", "Explain {}.", "What is {} for?", "Tell me about {}.")
# Short, since the laptop's model reads one byte at a time.
_MAX_NAME, _MAX_SUMMARY = 24, 60
LOOKUP = {
    "type": "function",
    "function": {"name": "lookup", "parameters": {"type": "object", "properties": {"name": {"type": "string"}}}},
}


@dataclass(frozen=True)
class DocstringChats:
    text_folders: tuple[str, ...]
    folder: str


def docstring_chats_step() -> ArtifactStep[None]:
    texts = [installed_text_step(package) for package in PACKAGES]
    return ArtifactStep(
        name="chats/docstrings",
        version="1",
        run=write_docstring_chats,
        build_config=lambda ctx: DocstringChats(tuple(map(ctx.artifact_path, texts)), ctx.output_path),
    )


def write_docstring_chats(config: DocstringChats) -> None:
    # One conversation for each name, so that no held-out question was trained on.
    summaries = dict(pair for folder in config.text_folders for pair in _summaries(folder))
    with fsspec.open(f"{config.folder}/chats.jsonl", "wt", encoding="utf-8") as file:
        for name, summary in summaries.items():
            print(json.dumps({"messages": _messages(name, summary), "tools": [LOOKUP]}), file=file)


def _summaries(folder: str) -> Iterator[tuple[str, str]]:
    with fsspec.open(f"{folder}/docs.jsonl", "rt", encoding="utf-8") as file:
        for document in map(json.loads, file):
            name, summary = document["name"].rpartition(".")[2], document["text"].partition("\n")[0].strip()
            if (
                not name.startswith("_")
                and len(name) <= _MAX_NAME
                and len(summary) <= _MAX_SUMMARY
                and summary[-1:] == "."
            ):
                yield name, summary


def _messages(name: str, summary: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": "lookup", "arguments": {"name": name}}}
    return [
        {"role": "user", "content": _QUESTIONS[zlib.crc32(name.encode()) % len(_QUESTIONS)].format(name)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": summary},
        {"role": "assistant", "content": summary},
    ]
