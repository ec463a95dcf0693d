"""What can be known to fail before anything is trained."""

import os
from pathlib import Path
from typing import Any

from marin_data import vocabulary_size
from marin_steps import ArtifactStep, StepError, StepRunner

from experiments.errors import LadderError
from experiments.ladder.stages import Stages


def check_before_training(stages: Stages, runner: StepRunner) -> None:
    """The runner checks each round as it comes, but a target's turn may come only after days of sweeping."""
    _check_store_is_apart(stages, runner.prefix)
    sweep = [run.step for run in stages.sweep()]
    if all(_is_built(step, runner) for step in sweep):
        return
    runner.check([*sweep, *(run.step for run in stages.expected_targets())])
    declared = stages.ladder.tokenizer
    if (declared.path or declared.hub) and declared.vocab_size:
        size = vocabulary_size(stages.corpus.tokenizer.path())
        if size > declared.vocab_size:
            raise LadderError(f"tokenizer.vocab_size: {declared.vocab_size} is less than the tokenizer's {size}.")


def _is_built(step: ArtifactStep[Any], runner: StepRunner) -> bool:
    try:
        runner.result(step)
    except StepError:
        return False
    return True


def _check_store_is_apart(stages: Stages, store: str) -> None:
    for name, source in stages.ladder.sources.items():
        if source.path and Path(os.path.normpath(store)).is_relative_to(os.path.normpath(source.path)):
            raise LadderError(
                f"sources.{name}.path: the store, {store}, lies inside it. A source's whole folder is checked for "
                "changes, so give the text a folder of its own, or move the store."
            )
