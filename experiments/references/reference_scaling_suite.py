"""The Delphi suite as one graph: 78 sweep runs, their analysis, and the optimal runs at 1e21, 1e22 and 1e23 FLOPs.

    with Ray("auto") as cluster:
        StepRunner("gs://BUCKET/store", cluster).run([step.lower() for step in build()])

Its settings are those of `delphi init --template delphi`, which also shows the folders that the corpora need.
"""

import os
from typing import Any

from marin_steps import ArtifactStep, Ray, StepRunner

from experiments.runs import Run, RunResult, training_step
from experiments.runs.run import compact
from experiments.studies.ladder.analysis import analysis_step
from experiments.studies.ladder.settings import FinishedRuns
from experiments.studies.ladder.sweep import grid_runs
from experiments.studies.ladder.targets import Targets
from experiments.workflow.arms import Arms
from experiments.workflow.file import TEMPLATES, read_ladder

__all__ = ["Ray", "StepRunner", "build"]


def build(corpora: str | None = None, tokenizer: str | None = None, runs: str | None = None) -> list[ArtifactStep[Any]]:
    """The suite's steps: the sweep, then the analysis, then the optimal runs. It reads no data.

    Args:
        corpora: The folder or URL that holds the corpora, by default $DELPHI_CORPORA.
        tokenizer: The Llama 3 tokenizer's folder or URL, by default $DELPHI_TOKENIZER.
        runs: A table of finished runs, for the analysis to read in place of the sweep.
    """
    # Locations are not part of a fingerprint, so the graph is whole without them. Running it names what is missing.
    corpora = corpora or os.environ.get("DELPHI_CORPORA", "/<set DELPHI_CORPORA>")
    tokenizer = tokenizer or os.environ.get("DELPHI_TOKENIZER", "/<set DELPHI_TOKENIZER>")
    ladder = read_ladder(TEMPLATES / "delphi.toml", folder=corpora)
    located = {
        "tokenizer": ladder.tokenizer.model_copy(update={"path": tokenizer}),
        "sweep": ladder.sweep.model_copy(update={"table": runs and FinishedRuns(path=str(runs))}),
    }
    ladder = ladder.model_copy(update=located)
    (arm,) = Arms(ladder).make()

    sweep = grid_runs(arm, [] if runs else ladder.budgets, ladder.sweep)
    steps = [training_step(run, ladder.hardware.resources(run), arm.scoring) for run in sweep]
    rows = [(run.budget or run.flops, step) for run, step in zip(sweep, steps, strict=True)]
    analysis = analysis_step(arm, ladder.sweep.table or rows, ladder.targets, is_only_arm=True)

    def optimal_step(run: Run) -> ArtifactStep[RunResult]:
        """Its model is the one that the analysis chooses, and `run` is the one that is expected."""
        assert run.budget and run.resources
        index = sorted(target.flops or 0 for target in ladder.targets).index(run.budget)
        return training_step(
            run,
            run.resources,
            arm.scoring,
            chosen=lambda ctx: ctx.resolved(analysis).predictions[index].candidate,
            name=f"runs/{compact(run.budget)}-optimal-s{run.seed}",
        )

    targets = Targets(ladder.targets, ladder.seeds, ladder.hardware, arms=1)
    return [*steps, analysis, *map(optimal_step, targets.expected_runs(arm))]
