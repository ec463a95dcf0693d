"""How today's release asks for each step that an earlier one stored."""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from marin_steps.migration import StoredStep

from experiments.migrate.forms import (
    Json,
    built_in,
    class_of,
    instance,
    key_in,
    mapping,
    path_of,
    plain,
    result_of,
    written,
)
from experiments.runs.run import folder_name
from experiments.runs.train_settings import canonical_model, canonical_optimizer
from experiments.sft.study import fine_tuning_optimizer

_KEY = re.compile(r"(?:/<store>/|<)([^\"<>]+?-[0-9a-f]{12})")
# The arguments that each stored choice now takes, of the fields that its config had.
_CHOICES = {
    "climb": ("finished", "options", "target_flops", "interval", "max_flops", "round_size"),
    "long-runs": ("finished", "options", "models"),
    "tuning": ("learning_rate", "adam_lr", "batch"),
    "search/next": ("runs", "limits", "objective", "seed", "round_size"),
    "search/found": ("runs", "limits", "objective", "pull"),
}


@dataclass(frozen=True)
class Request:
    """A step as it is asked for. Its config names other steps by the keys under which they are stored."""

    name: str
    config: Json
    version: str = "1"
    other_inputs: Iterable[str] = field(default=())

    @property
    def inputs(self) -> list[str]:
        return sorted({*_KEY.findall(json.dumps(self.config)), *self.other_inputs})

    @property
    def text(self) -> str:
        return json.dumps([self.name, self.version, self.config, self.inputs], sort_keys=True)


def with_keys_replaced(config: Json, keys: Mapping[str, str]) -> Json:
    def replaced(found: re.Match[str]) -> str:
        return found[0].replace(found[1], keys.get(found[1], found[1]))

    return json.loads(_KEY.sub(replaced, json.dumps(config)))


def run_request(step: StoredStep, old: dict[str, Json]) -> Request:
    """Of a `TrainingRun`, which held its validation sources and had its budget in its name."""
    numerics, design = plain(old["numerics"]), old["candidate"]
    kind, _, name = step.name.partition("/")
    if class_of(design):
        settings = _settings(design["fields"], numerics["rope_theta"])
        tokens = settings["batch_size"] * settings["steps"] * settings["seq_len"]
        name = folder_name(int(name.split("-d")[-1].partition("-")[0]), tokens, old["seed"])
    else:
        settings = _chosen_settings(design["result"], step.result, numerics["rope_theta"])
        name = f"optimal-{name.replace('-optimal', '')}"
    settings |= {"seed": old["seed"], "compute_dtype": numerics["compute_dtype"]}
    return Request(f"{kind}/{name}", _training(old["data"], settings, None, old.get("until")))


def fine_tuning_request(step: StoredStep, old: dict[str, Json]) -> Request:
    """Of a `Tuning`, which is now a run with an `init`."""
    settings = {
        "model": None,
        "rope_theta": None,
        "optimizer": written(fine_tuning_optimizer(float(old["learning_rate"]))),
        "z_loss": 0.0,
        "batch_size": old["batch_size"],
        "steps": plain(step.result)["steps"],
        "seq_len": old["seq_len"],
        "seed": 0,
        "compute_dtype": "auto",
        "own_code": {"tuple": []},
    }
    name = folder_name(None, old["batch_size"] * settings["steps"] * old["seq_len"], 0)
    return Request(f"runs/{name}", _training(old["data"], settings, base_weights(old), None))


def base_weights(tuning: dict[str, Json]) -> Json:
    tokenizer, base = tuning["tokenizer"]["result"].strip("<>"), key_in(tuning["base"])
    markers = instance("AddMarkers", tokenizer=tuning["tokenizer"], folder=path_of(tokenizer))
    divergence = result_of(base, ".divergence") if base.startswith("runs/") else None
    return instance(
        "Weights", folder=tuning["base"], is_run=tuning["base_is_run"], divergence=divergence, vocabulary_change=markers
    )


def run_weights(key: str) -> Json:
    divergence = result_of(key, ".divergence")
    return instance("Weights", folder=path_of(key), is_run=True, divergence=divergence, vocabulary_change=None)


def scores_request(
    name: str,
    weights: Json,
    run: Request,
    caches: dict[str, str],
    held_out: Iterable[str],
    rows: int | None = None,
    max_bytes: int | None = None,
) -> Request:
    settings = run.config["fields"]["settings"]["fields"]
    config = instance(
        "ScoreText",
        weights=weights,
        seq_len=settings["seq_len"],
        compute_dtype=settings["compute_dtype"],
        caches=mapping(caches),
        held_out={"tuple": sorted(held_out)},
        rows=rows,
        max_bytes=max_bytes,
        left_out=mapping({}),
    )
    return Request(f"scores/{name}", config)


def task_request(step: StoredStep, old: dict[str, Json], run: Request) -> Request:
    trained = old["run"]["fields"]
    weights = run_weights(key_in(trained["folder"]))
    config = instance(
        "ScoreTask", weights=weights, seq_len=trained["seq_len"], task=old["task"], left_out={"tuple": []}
    )
    return Request(f"{step.name.rpartition('/')[0]}/{run.name.removeprefix('runs/')}", config)


def choice_request(step: StoredStep) -> Request | None:
    arguments = _CHOICES.get(step.name) or _CHOICES.get(step.name.partition("/")[0])
    if not arguments or not class_of(step.config):
        return None
    return Request(step.name, mapping({name: step.config["fields"][name] for name in arguments}))


def sources_trained_on(data: Json) -> set[str]:
    fields = plain(data)
    stages = [fields["train_weights"], *fields["schedule"].values()]
    return {name for weights in stages for name, weight in weights.items() if weight}


def _training(old_data: Json, settings: dict[str, Json], init: Json, until: int | None) -> Json:
    data, trained = copy.deepcopy(old_data), sources_trained_on(old_data)
    for name in "components", "train_weights":
        data["fields"][name]["mapping"] = [pair for pair in data["fields"][name]["mapping"] if pair[0] in trained]
    data["fields"] |= {"validation": {"tuple": []}, "held_out": {"tuple": []}}
    spelt = instance("TrainSettings", **settings)
    return instance("Training", data=data, settings=spelt, init=init, until=until, output_path="/<output>")


def _settings(design: dict[str, Json], rope_theta: float) -> dict[str, Any]:
    """From a `CandidateConfig` or a `Design`."""
    optimizer, schedule = design["optimizer_config"], design.get("schedule")
    if schedule and class_of(optimizer) != "OptimizerSettings":
        optimizer, schedule = instance(optimizer["dataclass"], **optimizer["fields"] | {"schedule": schedule}), None
    model, own_theta = canonical_model(built_in(design["model_config"]), rope_theta)
    optimizer, z_loss = canonical_optimizer(built_in(optimizer), built_in(schedule), design.get("z_loss"))
    return {
        "model": written(model),
        "rope_theta": own_theta,
        "optimizer": written(optimizer),
        "z_loss": z_loss,
        "batch_size": design["batch_size"],
        "steps": design["train_steps"],
        "seq_len": design["seq_len"],
        "own_code": design.get("own_code", {"tuple": []}),
    }


def _chosen_settings(candidate: str, result: Json, rope_theta: float) -> dict[str, Any]:
    """Of an optimal run of the reference suite, whose model is a part of the analysis's result."""
    parts = {
        "model": "model_config",
        "optimizer": "optimizer_config",
        "batch_size": "batch_size",
        "steps": "train_steps",
    }
    chosen = {name: {"result": f"{candidate}.{attribute}"} for name, attribute in parts.items()}
    seq_len = plain(result)["candidate"]["seq_len"]
    return chosen | {"rope_theta": float(rope_theta), "z_loss": None, "seq_len": seq_len, "own_code": {"tuple": []}}
