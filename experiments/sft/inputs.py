"""The base model and the chat files that a user names, as steps."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marin_steps import ArtifactStep

from experiments.errors import LadderError
from experiments.files import exists, filesystem, read_bytes
from experiments.runs import Lab, Trial
from experiments.saved_model import SavedModel, find_model, own_config

_NO_EXPORT = "is of a class that transformers lacks, so it cannot be exported as a chat model"


@dataclass(frozen=True)
class BaseModel:
    step: ArtifactStep[Any]
    name: str
    params: int
    is_run: bool
    """A ladder's run, with checkpoints/ and tokenizer/. Otherwise a folder as transformers saves it."""
    has_template: bool = False


def saved_base(location: str) -> BaseModel:
    """From a ladder run's folder, a transformers folder, or a Hub name with an optional `@revision`."""
    saved = find_model(location)
    if saved.own_class:
        raise LadderError(f"The model at {location} {_NO_EXPORT}.")
    name = location if saved.is_finished else f"{location}, a run that has not finished"
    step = adopt_by_content("models/base", saved.folder)
    return BaseModel(step, name, saved.parameter_count(), saved.is_run, _has_template(saved))


def trained_base(lab: Lab, trial: Trial, ladder: str) -> BaseModel:
    run = trial.run
    name = f"{run.label}/{run.name} of {ladder}"
    if divergence := lab.result(trial.training).divergence:
        raise LadderError(f"{name} left no model to fine-tune. {divergence}")
    if own_config(run):
        raise LadderError(f"{name} {_NO_EXPORT}. Choose another with --run.")
    return BaseModel(trial.training, name, run.total_params, is_run=True)


def _has_template(saved: SavedModel) -> bool:
    settings = f"{saved.folder}/tokenizer_config.json"
    return exists(f"{saved.folder}/chat_template.jinja") or (
        exists(settings) and b'"chat_template"' in read_bytes(settings)
    )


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
