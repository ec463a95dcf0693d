"""The base model and the chat files that a user names, as steps."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marin_steps import ArtifactStep

from experiments.errors import LadderError
from experiments.files import filesystem

_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja"]
TINY_PARAMS = 2_000_000


@dataclass(frozen=True)
class BaseModel:
    step: ArtifactStep[Any]
    is_run: bool
    """A ladder's run, with checkpoints/ and tokenizer/. Otherwise a folder as transformers saves it."""
    has_chatted: bool
    """Whether the chat markers that its tokenizer already has were trained."""
    is_tiny: bool
    """A ladder's run with at most about TINY_PARAMS parameters."""


def base_model(location: str) -> BaseModel:
    """From a ladder run's folder, a transformers folder, or a Hub name with an optional `@revision`."""
    fs, path = filesystem(location)
    if not fs.exists(path) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", location):
        fs, path = filesystem(location := _download(location))
    is_run = fs.exists(f"{path}/checkpoints")
    if not is_run and not fs.exists(f"{path}/config.json"):
        raise LadderError(
            f"{location} is not a model: it has neither a run's checkpoints/ nor a config.json. "
            "Give a ladder file, a run's folder, a transformers folder or a Hub name."
        )
    settings = f"{path}/tokenizer_config.json"
    has_template = fs.exists(f"{path}/chat_template.jinja") or (
        fs.exists(settings) and b'"chat_template"' in fs.cat_file(settings)
    )
    # A checkpoint holds each weight and its two moments, in float32.
    is_tiny = is_run and fs.du(f"{path}/checkpoints") <= 12 * TINY_PARAMS
    return BaseModel(adopt_by_content("models/base", location), is_run, has_template, is_tiny)


def adopt_by_content(name: str, location: str) -> ArtifactStep[Any]:
    """A command line has no place for a version, so the content is the version: an edited file is a new input."""
    fs, path = filesystem(location)
    if not (files := sorted(fs.find(path))):
        raise LadderError(f"There is no file at {location}. Give a file or a folder.")
    digest = hashlib.sha256()
    for file in files:
        with fs.open(file, "rb") as content:
            # A single file's own name counts, since its suffix says how to read it.
            digest.update((file.removeprefix(path) or Path(file).name).encode())
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return ArtifactStep.adopt(name, digest.hexdigest()[:12], location)


def _download(hub_name: str) -> str:
    from huggingface_hub import snapshot_download

    repository, _, revision = hub_name.partition("@")
    try:
        return str(
            snapshot_download(repository, revision=revision or None, allow_patterns=_MODEL_FILES, ignore_patterns="*/*")
        )
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        reason = str(error).strip().partition("\n")[0]
        raise LadderError(f"{hub_name} is no folder here, and the Hub did not give it: {reason}") from error
