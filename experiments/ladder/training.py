"""One training run: a mixture and a candidate go in, and scores come out.

marin_train is imported only where a run starts, since JAX takes longer to import than a cached ladder takes to check.
"""

import contextlib
import json
import math
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Literal

import fsspec
from marin_data import LmDataConfig
from marin_scaling import CandidateConfig
from marin_steps import current_step

from experiments.files import copy_folder

if TYPE_CHECKING:
    from marin_train import TrainConfig

VOLATILE = ("checkpoints/step-*", "metrics.jsonl")
_CURVE_POINTS = 60
_MOST_LOG_LINES = 2000
_MOST_CPU_DEVICES = 4


@dataclass(frozen=True)
class Numerics:
    """What a candidate leaves open. The defaults are Delphi's."""

    compute_dtype: Literal["float32", "bfloat16"] = "bfloat16"
    rope_theta: float = 500_000.0


@dataclass(frozen=True)
class TrainingRun:
    data: LmDataConfig
    candidate: CandidateConfig
    seed: int
    numerics: Numerics
    validation_rows: int | None
    output_path: str
    cores: int = field(metadata={"fingerprint": "never"})


@dataclass(frozen=True)
class SourceUse:
    name: str
    share: float
    tokens: int
    available_tokens: int
    epochs: float


@dataclass(frozen=True)
class RunResult:
    candidate: CandidateConfig
    scores: dict[str, float]
    """The macro averages "loss" and "bits_per_byte" on held-out documents: NaN if the run diverged."""
    divergence: str | None
    curve: tuple[tuple[int, float], ...]
    """Tokens so far, and the mean training loss since the point before."""
    sources: tuple[SourceUse, ...]
    rows_identity: str
    """Equal for two runs only if they read the same batches."""


def train_config(candidate: CandidateConfig, seed: int, numerics: Numerics) -> "TrainConfig":
    from marin_train import AdamH, ModelConfig, Rope, TrainConfig, WarmupStableDecay

    settings = asdict(candidate.optimizer_config)
    schedule = WarmupStableDecay(warmup=settings.pop("warmup"), decay=settings.pop("decay"))
    return TrainConfig(
        model=ModelConfig(**asdict(candidate.model_config), rope=Rope(numerics.rope_theta)),
        z_loss=settings.pop("z_loss"),
        optimizer=AdamH(**settings, schedule=schedule),
        batch_size=candidate.batch_size,
        steps=candidate.train_steps,
        seed=seed,
        compute_dtype=numerics.compute_dtype,
        log_every=math.ceil(candidate.train_steps / _MOST_LOG_LINES),
    )


def train_run(run: TrainingRun) -> RunResult:
    from marin_train import Diverged, initialize_distributed, train

    here, candidate = current_step(), run.candidate
    if here.coordinator:
        initialize_distributed(here.coordinator, here.hosts, here.rank)
    else:
        _split_batches_over(min(run.cores, _MOST_CPU_DEVICES))
    rows = candidate.batch_size * candidate.train_steps
    data = run.data.open(candidate.seq_len, run.validation_rows, total_rows=rows)
    scores, divergence = {"loss": math.nan, "bits_per_byte": math.nan}, None
    try:
        evaluation = train(
            train_config(candidate, run.seed, run.numerics),
            data,
            run.output_path,
            callback=lambda metrics: here.progress(metrics["step"] / candidate.train_steps),
            progress=False,
        ).evaluation
        assert evaluation is not None, "A ladder always has a validation source."
        scores = {"loss": evaluation.loss, "bits_per_byte": evaluation.bits_per_byte}
    except Diverged as error:
        divergence = str(error)
    curve: tuple[tuple[int, float], ...] = ()
    if here.rank == 0:
        curve = _loss_curve(run.output_path)
        # So that the run's folder is a whole model, even after the token caches are deleted.
        copy_folder(run.data.tokenizer, f"{run.output_path}/tokenizer")
    sources = tuple(SourceUse(u.name, u.share, u.tokens, u.available_tokens, u.epochs) for u in data.usage(rows))
    return RunResult(candidate, scores, divergence, curve, sources, data.identity(rows))


def _split_batches_over(cores: int) -> None:
    """A ladder's matrices are too small for threads to share, so each core is made a device with rows of its own."""
    import jax

    with contextlib.suppress(RuntimeError):  # JAX has started in this process, and keeps its devices.
        jax.config.update("jax_num_cpu_devices", cores)


def _loss_curve(output_path: str) -> tuple[tuple[int, float], ...]:
    # The log, unlike the callback, also has the steps from before an interruption.
    fs, folder = fsspec.url_to_fs(output_path, use_listings_cache=False)
    records = map(json.loads, fs.cat_file(f"{folder}/metrics.jsonl").splitlines())
    points = [(r["throughput/total_tokens"], r["train/loss"]) for r in records if r.get("train/loss") is not None]
    size = max(1, math.ceil(len(points) / _CURVE_POINTS))
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return tuple((group[-1][0], fmean(loss for _, loss in group)) for group in groups)
