"""A model that a user names: a run's folder, a transformers folder or a Hub name."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marin_steps import ArtifactStep

from experiments.errors import LadderError, trainer_errors
from experiments.files import filesystem, is_url, read_bytes
from experiments.runs.weights import Weights

if TYPE_CHECKING:
    from marin_train import ModelInfo

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja"]


@dataclass(frozen=True)
class SavedModel:
    folder: str
    is_run: bool
    """It has checkpoints/ and tokenizer/. Otherwise it is a folder as transformers saves it."""

    @cached_property
    def info(self) -> "ModelInfo":
        from marin_train import inspect_model

        with trainer_errors():
            return inspect_model(self.folder)

    @property
    def model(self) -> Any:
        if self.info.config is None:
            raise LadderError(
                f"{self.folder} holds a {self.info.class_name}, which is not built in. Give the ladder file or the "
                "Run that names that class."
            )
        return self.info.config

    @cached_property
    def step(self) -> ArtifactStep[Any]:
        return adopt_by_content("models/base", self.folder)

    def finished_weights(self) -> Weights:
        if not self.info.is_finished:
            raise LadderError(f"The run at {self.folder} has not finished. It diverged, stopped, or is still training.")
        self.model  # noqa: B018
        return Weights(self.folder, self.is_run)


def start_of_text(weights: Weights) -> list[int]:
    """The ids that transformers puts before any text, such as Llama's start of text. A run read none."""
    if weights.is_run:
        return []
    try:
        processor = json.loads(read_bytes(f"{weights.folder}/tokenizer.json")).get("post_processor") or {}
    except (OSError, ValueError) as error:
        raise LadderError(f"Cannot read tokenizer.json of {weights.folder}: {error}") from None
    return [
        id_
        for template in processor.get("processors", [processor])
        for piece in takewhile(lambda piece: "SpecialToken" in piece, template.get("single", []))
        for id_ in template["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    ]


def find_model(location: str) -> SavedModel:
    """A Hub name may end in `@revision`. A path that exists is never taken for one."""
    fs, path = filesystem(location)
    if not fs.exists(path) and _HUB_NAME.fullmatch(location):
        fs, path = filesystem(location := _download(location))
    has_config = fs.exists(f"{path}/config.json")
    is_run = fs.exists(f"{path}/checkpoints") and (fs.exists(f"{path}/tokenizer") or not has_config)
    if not is_run and not has_config:
        raise LadderError(
            f"{location} is not a model: it has neither a run's checkpoints/ nor a config.json. "
            "Give a ladder file, a run's folder, a transformers folder or a Hub name."
        )
    return SavedModel(location.rstrip("/") if is_url(location) else path, is_run)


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
