"""The step that trains a run. Making one reads nothing."""

from collections.abc import Callable, Mapping
from typing import Any

from marin_scaling import CandidateConfig
from marin_steps import ArtifactStep, Resources, StepContext

from experiments.runs.results import RunResult
from experiments.runs.run import Run
from experiments.runs.scoring import Scoring
from experiments.runs.training import VOLATILE, TrainingRun, train_run
from experiments.runs.watching import Tracking

# Even the smallest run compiles and is scored, which takes about as long as this many FLOPs on a core.
_OVERHEAD_FLOPS = 5e10


def training_step(
    run: Run,
    resources: Resources,
    scoring: Scoring | None = None,
    *,
    until: int | None = None,
    trunks: Mapping[str, str] | None = None,
    tracking: Tracking | None = None,
    chosen: Callable[[StepContext], CandidateConfig] | None = None,
    name: str | None = None,
) -> ArtifactStep[RunResult]:
    """The whole run, or as a trunk its steps before `until`.

    Args:
        scoring: Delphi's decoder with AdamH is scored as it ends, and has its validation sources in its fingerprint.
            Stores depend on that. `same_training` finds such a run again under other validation.
        trunks: The folder to go on from, by a step's fingerprint. It is read only when the step starts.
        chosen: Gives the model from another step's result, for a graph that must exist up front. `run` is then only
            the expected one, and `name` replaces its name.
    """
    design = run.design
    named = scoring if run.is_delphis and until is None else None
    stages = run.data.stage_steps(run.steps).items()
    later = {start * run.batch_size: weights for start, weights in stages if start < (until or run.steps)}

    def build_config(ctx: StepContext) -> TrainingRun:
        fingerprint = "" if ctx.is_fingerprint else step.fingerprint()
        return TrainingRun(
            run.data.config(ctx, later, named.sources, named.held_out) if named else run.data.config(ctx, later),
            chosen(ctx) if chosen else design,
            run.seed,
            run.numerics,
            named.rows if named else None,
            ctx.output_path,
            until,
            trunk=(trunks or {}).get(fingerprint),
            cores=resources.cpus,
            trackers=tracking.of(f"{run.label}/{run.name}", fingerprint) if tracking and not until else None,
        )

    step_name = name or f"{'trunks' if until else 'runs'}/{run.name}"
    step = ArtifactStep(
        step_name,
        "1",
        train_run,
        build_config,
        resources=resources,
        resumable=True,
        volatile=VOLATILE,
        cost=1 + run.flops / _OVERHEAD_FLOPS,
        affinity=(run.model, run.batch_size),
        label=f"{step_name} ({run.label})",
    )
    return step


def same_training(config: Any) -> Any:
    """What of a training step's canonical config decides its weights: all but how it is scored."""
    fields = config["fields"]
    data = fields["data"]["fields"]
    stages = [data["train_weights"], *(weights for _, weights in data["schedule"]["mapping"])]
    read = {name for weights in stages for name, weight in weights["mapping"] if weight}
    for key in "components", "train_weights":
        data[key] = [pair for pair in data[key]["mapping"] if pair[0] in read]
    del fields["validation_rows"], data["validation"], data["held_out"]
    return config
