"""A model that a user names: a run's folder, a transformers folder or a Hub name. Only `load` starts JAX."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from experiments.errors import LadderError
from experiments.files import filesystem, is_url
from experiments.runs import Run

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja"]
_UNDECLARED_LENGTH = 2048  # As in lm-eval.


@dataclass(frozen=True)
class SavedModel:
    folder: str
    is_run: bool
    """A run, with checkpoints/ and tokenizer/. Otherwise a folder as transformers saves it."""
    config: Any = None
    """Of a run whose model is a user's class, which its checkpoint cannot supply."""

    @property
    def tokenizer(self) -> str:
        return self.folder + "/tokenizer" * self.is_run

    @property
    def is_finished(self) -> bool:
        return not self.is_run or self._manifest["step"] == self._manifest["steps"]

    @property
    def own_class(self) -> str | None:
        """The name of a class that a user wrote."""
        name = self._manifest["model"].get("class") if self.is_run else None
        return None if name in (None, "ModelConfig", "MoeConfig") else name

    def check_loadable(self) -> None:
        if not self.is_finished:
            raise LadderError(f"The run at {self.folder} has not finished. It diverged, stopped, or is still training.")
        if self.own_class and not self.config:
            raise LadderError(f"{self.folder} holds a {self.own_class}. Give the ladder file that names that class.")

    def load(self) -> Any:
        """The weights that it ended with, and never those of an earlier checkpoint."""
        self.check_loadable()
        from marin_train import TrainError, load_hf, load_model

        try:
            return load_model(self.folder, config=self.config, finished=True) if self.is_run else load_hf(self.folder)
        except TrainError as error:
            raise LadderError(str(error)) from error

    def context_length(self) -> int | None:
        """What a run was trained on, which is unknown once its log is gone, or what a config.json declares."""
        if not self.is_run:
            return int(self._json("config.json").get("max_position_embeddings") or _UNDECLARED_LENGTH)
        fs, path = filesystem(self.folder)
        manifest = self._manifest
        try:
            last = json.loads(fs.cat_file(f"{path}/metrics.jsonl").splitlines()[-1])
            return int(last["throughput/total_tokens"] * manifest["step"] // (last["step"] * manifest["rows"]))
        except (OSError, ValueError, LookupError, TypeError, ZeroDivisionError):
            return None

    def parameter_count(self) -> int:
        if self.is_run:
            arrays = self._manifest["arrays"]
            return sum(math.prod(array["shape"]) for name, array in arrays.items() if name.startswith("model."))
        shapes = dict(self._tensor_shapes())
        if self._json("config.json").get("tie_word_embeddings") and any("embed_tokens" in name for name in shapes):
            shapes.pop("lm_head.weight", None)
        return sum(map(math.prod, shapes.values()))

    def prefix(self) -> list[int]:
        """The ids that transformers puts before any text, such as Llama's start of text. A run read none."""
        if self.is_run:
            return []
        processor = self._json("tokenizer.json").get("post_processor") or {}
        return [
            id_
            for template in processor.get("processors", [processor])
            for piece in takewhile(lambda piece: "SpecialToken" in piece, template.get("single", []))
            for id_ in template["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
        ]

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        """Of the newest checkpoint. See docs/checkpoint-format.md."""
        fs, path = filesystem(self.folder)
        names = [name.rstrip("/").rpartition("/")[2] for name in fs.ls(f"{path}/checkpoints", detail=False)]
        steps = {name: int(found[1]) for name in names if (found := re.fullmatch(r"(?:step|final)-(\d+)", name))}
        for name in sorted(steps, key=steps.__getitem__, reverse=True):
            if (manifest := self._json(f"checkpoints/{name}/checkpoint.json")).get("complete"):
                return manifest
        raise LadderError(f"The run at {self.folder} has no checkpoint.")

    def _tensor_shapes(self) -> Iterator[tuple[str, list[int]]]:
        fs, path = filesystem(self.folder)
        for file in fs.ls(path, detail=False):
            if re.search(r"/model[^/]*\.safetensors$", file):
                try:
                    size = min(int.from_bytes(fs.cat_file(file, 0, 8), "little"), fs.size(file))
                    header = json.loads(fs.cat_file(file, 8, 8 + size))
                except ValueError:
                    raise LadderError(f"{file} is cut short, or is not safetensors.") from None
                yield from ((name, tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")

    def _json(self, name: str) -> dict[str, Any]:
        fs, path = filesystem(self.folder)
        try:
            return dict(json.loads(fs.cat_file(f"{path}/{name}")))
        except FileNotFoundError:
            raise LadderError(f"{self.folder} has no {name}.") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise LadderError(f"{name} of {self.folder} is not a JSON object: {error}") from None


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


def own_config(run: Run) -> Any:
    """A run's model, if its class is one that a user wrote."""
    return None if type(run.model).__module__.startswith(("marin_scaling.", "marin_train.")) else run.model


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
