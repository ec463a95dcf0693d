"""The Delphi suite as one graph: 78 sweep runs, their analysis, and the optimal runs at 1e21, 1e22 and 1e23 FLOPs.

    with Ray("auto") as cluster:
        StepRunner("gs://BUCKET/store", cluster).run([step.lower() for step in build()])

Its settings are those of `delphi init --template delphi`, which also shows the folders that the corpora need.
"""

import os
from typing import Any

from marin_steps import ArtifactStep, Ray, StepRunner

from experiments.ladder.file import TEMPLATES, read_ladder
from experiments.ladder.settings import FinishedRuns
from experiments.ladder.stages import Stages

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
    stages = Stages(ladder.model_copy(update=located))
    (mixture,) = ladder.weights
    sweep = stages.sweep()
    analysis = stages.analysis(mixture, sweep)
    return [*(run.step for run in sweep), analysis, *stages.deferred_runs(mixture, analysis)]
