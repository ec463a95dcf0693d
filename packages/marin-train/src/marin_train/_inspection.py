"""What a saved model is, found out without reading its weights."""

import math
import os
from dataclasses import dataclass
from typing import Any

from marin_train._checkpoint.folder import Checkpoint, run_folder
from marin_train._checkpoint.reading import read_newest, stored_config
from marin_train._checkpoint.run import BUILT_IN
from marin_train._errors import TrainError
from marin_train._hf.folder import open_folder
from marin_train._hf.load import read_config
from marin_train._hf.record import checked
from marin_train._model.config import ModelConfig
from marin_train._storage import Location, reaching
from marin_train._training.metrics import read_log


@dataclass(frozen=True)
class ModelInfo:
    config: ModelConfig | None
    """None for a class of your own, since no code that a checkpoint names is imported."""
    class_name: str
    parameter_count: int
    is_finished: bool
    """Whether a run has taken its last step. True for a transformers folder."""
    context_length: int | None
    """The length of a run's rows, or the one that a transformers folder declares. None where it is unknown."""
    rows: int = 0
    """How many a run has read."""


def inspect_model(location: Location) -> ModelInfo:
    """Describes the model in a run's folder, a checkpoint's folder or a transformers folder."""
    name = os.fspath(location)
    with reaching(name):
        info, _ = read_newest(name, _from_checkpoint, together=False, fall_back=False)
        if info is not None:
            return info
        with open_folder(location) as folder:
            if folder.find("config.json") is None:
                raise TrainError(f"{name} has no checkpoint and no config.json. Give a run's or a transformers folder.")
            config = read_config(checked(folder))
    return ModelInfo(config, type(config).__name__, config.parameter_count, True, config.max_positions)


def _from_checkpoint(checkpoint: Checkpoint, manifest: dict[str, Any]) -> ModelInfo:
    class_name = manifest["model"].get("class", "ModelConfig")
    shapes = [array["shape"] for name, array in manifest["arrays"].items() if name.startswith("model.")]
    return ModelInfo(
        config=stored_config(checkpoint, manifest["model"]) if class_name in BUILT_IN else None,
        class_name=class_name,
        parameter_count=sum(map(math.prod, shapes)),
        is_finished=manifest["step"] == manifest["steps"],
        context_length=manifest.get("seq_len") or _logged_seq_len(checkpoint, manifest),
        rows=manifest["rows"],
    )


def _logged_seq_len(checkpoint: Checkpoint, manifest: dict[str, Any]) -> int | None:
    """Older checkpoints lack `seq_len`, which follows from the log's count of tokens."""
    folder = run_folder(checkpoint.url)
    for record in [] if folder is None else read_log(folder):
        if record.get("step") and manifest["rows"] and (tokens := record.get("throughput/total_tokens")):
            return int(tokens * manifest["step"] // (record["step"] * manifest["rows"]))
    return None
