"""The results that earlier releases kept inside a training step's, as today's values."""

import json
import math
from statistics import fmean
from typing import Any

from marin_scaling import IsoFlopRecord, ModelShape
from marin_steps.migration import StoredStep

from experiments.files import read_bytes
from experiments.migrate.forms import plain
from experiments.runs.results import RunResult, Score, Scores, SourceUse, loss_curve
from experiments.runs.run_log import read_log


def run_result(step: StoredStep) -> RunResult:
    old = plain(step.result)
    sources = tuple(SourceUse(**use) for use in old["sources"])
    return RunResult(old["divergence"], old["curve"], sources, old["rows_identity"], old.get("took_a_step", True))


def fine_tuning_result(step: StoredStep) -> RunResult:
    """What it read was not recorded."""
    cause = plain(step.result).get("divergence")
    curve = loss_curve(read_log(step.folder))
    return RunResult(cause and f"Training diverged: {cause}.", curve, (), rows_identity="")


def final_scores(step: StoredStep) -> Scores:
    """Of a run that was scored as it ended."""
    old = plain(step.result)
    sources = {name: Score(**score) for name, score in old.get("source_scores", {}).items()}
    return Scores(**old["scores"], sources=sources or _logged_scores(step.folder, old["scores"]))


def sweep_record(step: StoredStep, label: str, budget: float, metric: str) -> IsoFlopRecord:
    old = plain(step.result)
    size = old["candidate"]
    shape, tokens = ModelShape(**size["model_config"]), size["batch_size"] * size["seq_len"] * size["train_steps"]
    return IsoFlopRecord(
        tokens,
        old["scores"][metric],
        tokens * shape.flops_per_token(size["seq_len"]),
        shape.params,
        label,
        budget,
        step.name,
        seed=step.config["fields"]["seed"],
        unique_tokens=run_result(step).unique_tokens,
    )


def _logged_scores(folder: str, means: dict[str, float]) -> dict[str, Score]:
    """Release e879d6b kept each source's score only in the log. They count only if they give the stored means."""
    try:
        last: dict[str, Any] = json.loads(read_bytes(f"{folder}/metrics.jsonl").splitlines()[-1])
        keys = [key.removesuffix("/bpb") for key in last if key.startswith("eval/tokens/") and key.endswith("/bpb")]
        scores = {key.removeprefix("eval/tokens/"): Score(last[f"{key}/loss"], last[f"{key}/bpb"]) for key in keys}
        logged = {metric: fmean(getattr(score, metric) for score in scores.values()) for metric in means}
    except (OSError, ValueError, LookupError, TypeError):
        return {}
    return scores if all(math.isclose(logged[metric], means[metric]) for metric in means) else {}
