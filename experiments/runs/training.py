"""What a training step does on its worker.

The names and fields of these classes are in stored fingerprints and results. marin_train is imported only where a run
starts, since JAX takes longer to import than a finished ladder takes to check.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from marin_data import LmDataConfig
from marin_scaling import CandidateConfig, ModelShape, OptimizerSettings
from marin_steps import current_step

from experiments.files import copy_folder
from experiments.runs.devices import claim_devices
from experiments.runs.results import RunResult, Scores, SourceUse, loss_curve
from experiments.runs.watching import Trackers, Watcher

if TYPE_CHECKING:
    from marin_train import TrainConfig

VOLATILE = ("checkpoints/step-*", "metrics.jsonl")
_MOST_LOG_LINES = 2000
_EXECUTION = {"fingerprint": "never"}


@dataclass(frozen=True)
class Numerics:
    """What a shape leaves open. The defaults are Delphi's. A model that is given whole has its own RoPE."""

    compute_dtype: Literal["float32", "bfloat16"] = "bfloat16"
    rope_theta: float = 500_000.0


@dataclass(frozen=True)
class Design:
    """Stands where a `CandidateConfig` would, for a run that is more than Delphi's decoder and AdamH."""

    model_config: Any
    optimizer_config: Any
    batch_size: int
    train_steps: int
    seq_len: int
    schedule: Any
    z_loss: float | None
    own_code: tuple[str, ...]
    """A digest for each class that the user wrote. A fingerprint otherwise knows a class by its name alone."""


@dataclass(frozen=True)
class TrainingRun:
    data: LmDataConfig
    candidate: CandidateConfig | Design
    seed: int
    numerics: Numerics
    validation_rows: int | None
    output_path: str
    until: int | None = field(default=None, metadata={"fingerprint": "unless_default"})
    trunk: str | None = field(default=None, metadata=_EXECUTION)
    """A run whose steps are this one's first, bit for bit."""
    cores: int = field(default=1, metadata=_EXECUTION)
    trackers: Trackers | None = field(default=None, metadata=_EXECUTION)


def model_config(model: Any, numerics: Numerics) -> Any:
    from marin_train import ModelConfig, Rope

    return ModelConfig(**asdict(model), rope=Rope(numerics.rope_theta)) if isinstance(model, ModelShape) else model


def train_config(design: CandidateConfig | Design, seed: int, numerics: Numerics) -> "TrainConfig":
    from marin_train import AdamH, TrainConfig, WarmupStableDecay

    optimizer: Any = design.optimizer_config
    z_loss = 0.0
    if isinstance(optimizer, OptimizerSettings):
        settings = asdict(optimizer)
        schedule = WarmupStableDecay(warmup=settings.pop("warmup"), decay=settings.pop("decay"))
        z_loss = settings.pop("z_loss")
        optimizer = AdamH(**settings, schedule=schedule)
    if isinstance(design, Design):
        optimizer = optimizer if design.schedule is None else replace(optimizer, schedule=design.schedule)
        z_loss = z_loss if design.z_loss is None else design.z_loss
    return TrainConfig(
        model=model_config(design.model_config, numerics),
        optimizer=optimizer,
        z_loss=z_loss,
        batch_size=design.batch_size,
        steps=design.train_steps,
        seed=seed,
        compute_dtype=numerics.compute_dtype,
        log_every=math.ceil(design.train_steps / _MOST_LOG_LINES),
    )


def train_run(run: TrainingRun) -> RunResult:
    claim_devices(run.cores)
    from marin_train import Diverged, train

    here, design = current_step(), run.candidate
    last_step = run.until or design.train_steps
    data = run.data.open(design.seq_len, run.validation_rows, total_rows=design.batch_size * design.train_steps)
    config = train_config(design, run.seed, run.numerics)
    scores, divergence = Scores(), None
    with Watcher(last_step, run.trackers, config) as watcher:
        try:
            trained = train(
                config,
                data,
                run.output_path,
                callback=watcher,
                progress=False,
                continue_from=run.trunk,
                should_stop=lambda: here.stopping,
                until=run.until,
                accept_edits=True,  # The fingerprint and the runner watch the code.
            )
            scores = Scores.of(trained.evaluation) if trained.evaluation else scores
        except Diverged as error:
            divergence = str(error)
    curve: tuple[tuple[int, float], ...] = ()
    if here.rank == 0:
        curve = loss_curve(run.output_path)
        # So that the run's folder is a whole model, even after the token caches are deleted.
        copy_folder(run.data.tokenizer, f"{run.output_path}/tokenizer")
    rows = design.batch_size * last_step
    return RunResult(
        candidate=design if isinstance(design, CandidateConfig) else None,
        scores={"loss": scores.loss, "bits_per_byte": scores.bits_per_byte},
        divergence=divergence,
        curve=curve,
        sources=tuple(SourceUse(u.name, u.share, u.tokens, u.available_tokens, u.epochs) for u in data.usage(rows)),
        rows_identity=data.identity(rows),
        source_scores=scores.sources,
        took_a_step=watcher.first_step != last_step,
    )
