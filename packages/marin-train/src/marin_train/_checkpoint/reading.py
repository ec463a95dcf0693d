"""Finding the newest checkpoint that is whole, and loading its model."""

import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Any

from marin_train._checkpoint.folder import Checkpoint, Tree, find_checkpoints
from marin_train._checkpoint.manifest import Damaged
from marin_train._checkpoint.run import BUILT_IN, changes, check_code, describe_model
from marin_train._errors import TrainError
from marin_train._model.check import SEQ_LEN
from marin_train._model.config import ModelConfig
from marin_train._model.digest import model_digest
from marin_train._model.protocol import Model
from marin_train._model.rope import Llama3Scaling, Rope
from marin_train._model.transformer import Transformer, model_shapes
from marin_train._parallel.hosts import on_any_host
from marin_train._parallel.sharding import spread_model
from marin_train._storage import Location, reaching

logger = logging.getLogger(__name__)

REPAIR = (
    "Restore it from a backup, or delete that checkpoint's folder and call train() for that run again. "
    "To use an older checkpoint, give its own folder."
)


def load_model(
    path: Location,
    *,
    config: Model | None = None,
    finished: bool = False,
    sharded: bool = False,
    accept_edits: bool = False,
) -> Transformer:
    """The model in a run's newest checkpoint, or in the one checkpoint that `path` names.

    Args:
        config: The model's config. A class of your own needs it, since no code that a checkpoint names is imported.
        finished: Accept only the weights after the run's last step.
        sharded: Spread the weights over all devices, for `evaluate`. Every host must then make this call.
        accept_edits: Load them though the code of `config`'s class is not what it was in training.
    """
    location = os.fspath(path)

    def read(checkpoint: Checkpoint, manifest: dict[str, Any]) -> Transformer:
        if finished and manifest["step"] != manifest["steps"]:
            raise TrainError(
                f"The run at {location} has not finished: its newest checkpoint is at step {manifest['step']} of "
                f"{manifest['steps']}. It diverged, was stopped, or is still training."
            )
        if config is not None and (changed := changes(manifest["model"], describe_model(config))):
            raise TrainError(f"{checkpoint.url} holds another model than config describes ({changed}).")
        if config is not None:
            digest = model_digest(config, manifest.get("seq_len") or SEQ_LEN)
            check_code(checkpoint.url, manifest, "model", digest, accept_edits)
        wanted = config or stored_config(checkpoint, manifest["model"])
        template = spread_model(wanted) if sharded else model_shapes(wanted)
        return checkpoint.read(manifest, {"model": template})["model"]

    model, _ = read_newest(location, read, together=sharded, fall_back=False)
    if model is None:
        raise no_checkpoint(f"There is no checkpoint at {location}.", location)
    return model


def no_checkpoint(problem: str, location: str) -> TrainError:
    parent, _, name = location.rstrip("/").rpartition("/")
    if name == "checkpoints":
        return TrainError(
            f"{location} is the folder of a run's checkpoints. Give the run's own folder, {parent or '.'}, "
            "for the newest of them, or give one of the folders inside it."
        )
    return TrainError(f"{problem} Give the folder that train() wrote to.")


def read_newest(
    location: str, read: Callable[[Checkpoint, dict[str, Any]], Tree], together: bool = True, fall_back: bool = True
) -> tuple[Tree | None, set[Checkpoint]]:
    """What `read` makes of the newest checkpoint that is whole, and the damaged ones that were passed over.

    With `together`, every host makes this call, and damage that one host finds counts for all.
    """
    damage: dict[Checkpoint, str] = {}
    with reaching(location):
        found = find_checkpoints(location)
    for checkpoint in found:
        result, problem = None, ""
        try:
            if (manifest := checkpoint.manifest()) is not None:
                result = read(checkpoint, manifest)
        except Damaged as error:
            problem = str(error)
        if together and on_any_host(bool(problem))[0]:
            problem = problem or f"{checkpoint.url} is damaged in another host's shards"
        if problem and not fall_back:
            raise TrainError(f"{problem}. {REPAIR}")
        if problem:
            damage[checkpoint] = problem
        elif result is not None:
            for problem in damage.values():
                logger.warning("%s. Using the older %s instead.", problem, checkpoint.url)
            return result, set(damage)
    if damage:
        raise TrainError(
            f"No checkpoint at {location} can be read:\n  " + "\n  ".join(damage.values()) + "\n"
            "Restore one from a backup, or delete them to start again from step 0."
        )
    return None, set()


def stored_config(checkpoint: Checkpoint, fields: dict[str, Any]) -> ModelConfig:
    fields = dict(fields)
    name = fields.pop("class", "ModelConfig")
    if (kind := BUILT_IN.get(name)) is None:
        raise TrainError(f"{checkpoint.url} holds a model of the class {name}. Use load_model(path, config=...).")
    if unknown := fields.keys() - {known.name for known in dataclasses.fields(kind)}:
        raise TrainError(f"{checkpoint.url} uses {', '.join(sorted(unknown))}, which needs a newer marin-train.")
    scaling = fields["rope"]["scaling"]
    return kind(**{**fields, "rope": Rope(fields["rope"]["theta"], scaling and Llama3Scaling(**scaling))})
