"""The Delphi suite as one graph: 78 sweep runs, their analysis, and the optimal runs at 1e21, 1e22 and 1e23 FLOPs.

    with marin_steps.Ray("auto") as cluster:
        StepRunner("gs://BUCKET/store", cluster).run([step.lower() for step in build()])

Its settings are those of `delphi init --template delphi`, which also shows the folders that the corpora need.
"""

import math
import os
from dataclasses import replace
from typing import Any

from marin_scaling import IsoFlopRecord
from marin_steps import ArtifactStep, StepContext, StepRunner

from experiments.runs import Run, RunResult, Scores, Scoring, training_step
from experiments.runs.run import compact
from experiments.runs.scoring_steps import Scorer
from experiments.runs.steps import trained_weights
from experiments.runs.train_settings import TrainSettings
from experiments.studies.ladder.analysis import ScoredRun, analysis_step
from experiments.studies.settings import FinishedRuns
from experiments.workflow.file import TEMPLATES, read_ladder
from experiments.workflow.variants import first_state

__all__ = ["StepRunner", "build"]


def build(corpora: str | None = None, tokenizer: str | None = None, runs: str | None = None) -> list[ArtifactStep[Any]]:
    """The suite's steps: the sweep's runs, the analysis, and the scores of the optimal runs. It reads no data.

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
    state = first_state(ladder.model_copy(update=located))
    scope, (variant,) = state.scope, state.variants
    # As in Delphi, nothing is left out of the scores.
    scoring = replace(variant.scoring, left_out={})

    sweep = [replace(run, resources=ladder.hardware.resources(run)) for run in scope.grid_runs(variant)]
    trainings = [training_step(run, ladder.hardware.resources(run)) for run in sweep]
    scores = [_scores(run, training, scoring) for run, training in zip(sweep, trainings, strict=True)]

    def rows(ctx: StepContext) -> tuple[ScoredRun, ...]:
        return tuple(ScoredRun(_record(run), ctx.resolved(step)) for run, step in zip(sweep, scores, strict=True))

    analysis = analysis_step(variant, scope, rows)

    def optimal_run(expected: Run) -> ArtifactStep[Scores]:
        assert expected.budget and expected.resources
        index = sorted(target.flops or 0 for target in ladder.targets).index(expected.budget)

        def chosen(ctx: StepContext) -> TrainSettings:
            size = ctx.resolved(analysis).predictions[index].candidate
            sized = replace(expected.settings, model=size.model_config, optimizer=size.optimizer_config)
            return replace(sized, batch_size=size.batch_size, steps=size.train_steps)

        name = f"optimal-{compact(expected.budget)}-s{expected.seed}"
        return _scores(expected, training_step(expected, expected.resources, chosen=chosen, name=name), scoring)

    return [*trainings, analysis, *map(optimal_run, scope.expected_target_runs(variant))]


def _scores(run: Run, training: ArtifactStep[RunResult], scoring: Scoring) -> ArtifactStep[Scores]:
    assert run.resources
    name = training.name.removeprefix("runs/")
    return Scorer(run, trained_weights(run, training), scoring, run.resources, name).on_text()


def _record(run: Run) -> IsoFlopRecord:
    return IsoFlopRecord(run.tokens, math.nan, run.flops, run.params, run.label, run.budget, f"runs/{run.name}")
