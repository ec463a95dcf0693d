"""Which model a target stands for, and the runs that train it."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from marin_scaling import CandidateConfig, ScalingError, ScalingWarning

from experiments.errors import LadderError
from experiments.runs import Arm, Hardware, Run
from experiments.studies.ladder.analysis import optimal_candidate
from experiments.studies.ladder.settings import Target
from experiments.studies.ladder.sweep import check_sizes

# With fewer, rounding to whole steps can miss a budget by more than 1%.
_FEWEST_STEPS = 50
# How far `params` may lie beyond the recipe's smallest or largest model.
_REACH = 1.25


@dataclass(frozen=True)
class Targets:
    """A ladder's targets, and where they train."""

    each: Sequence[Target]
    seeds: Sequence[int]
    hardware: Hardware
    arms: int

    def runs(self, arm: Arm, target: Target, candidate: CandidateConfig) -> list[Run]:
        multiples = arm.recipe.multiples(candidate)
        multiples = replace(multiples, batch=1) if target.batch_size else multiples
        run = arm.run(candidate, "target", multiples, budget=target.flops)
        side_by_side = self.arms * sum(len(each.seeds or self.seeds) for each in self.each)
        resources = self._hardware(target).resources(run, side_by_side)
        return [replace(run, seed=seed, resources=resources) for seed in target.seeds or self.seeds]

    def expected_runs(self, arm: Arm) -> list[Run]:
        return [run for target in self.each for run in self.runs(arm, target, expected_candidate(arm, target))]

    def largest_flops(self, arm: Arm) -> float:
        return max((expected_candidate(arm, target).flops for target in self.each), default=0)

    def check(self, arm: Arm) -> None:
        for target in self.each:
            if target.flops:
                check_sizes(arm, "targets", target.flops, least=1)
            candidate = expected_candidate(arm, target)
            steps, seq_len = candidate.train_steps, arm.recipe.seq_len
            if target.batch_size and steps < _FEWEST_STEPS:
                raise LadderError(
                    f"targets: a batch_size of {target.batch_size:,} leaves {steps} of at least {_FEWEST_STEPS} steps "
                    f"for {candidate.flops:.3g} FLOPs. It counts rows of {seq_len:,} tokens, and not tokens."
                )
            if target.tokens and target.tokens < (least := candidate.batch_size * seq_len):
                raise LadderError(f"targets: {target.tokens:g} tokens are less than one step, which takes {least:,}.")

    def _hardware(self, target: Target) -> Hardware:
        hardware = self.hardware
        if not (target.tpu or target.gpus or target.hosts):
            return hardware
        own = {"tpu": target.tpu, "gpus": target.gpus or hardware.gpus, "hosts": target.hosts or hardware.hosts}
        return hardware.model_copy(update=own)


def expected_candidate(arm: Arm, target: Target) -> CandidateConfig:
    """The model of a chosen size, or the one that a budget buys if the sweep finds the law that the recipe expects."""
    recipe = arm.recipe
    if target.flops:
        with warnings.catch_warnings(action="ignore", category=ScalingWarning):  # The real fit gives its own.
            return optimal_candidate(recipe.expected, recipe.rules, recipe.seq_len, target.flops, target.batch_size)
    assert target.tokens
    try:
        return recipe.sized(target.width or _nearest_width(arm, target.params or 0), target.tokens, target.batch_size)
    except ScalingError as error:
        raise LadderError(f"targets: {str(error).replace('hidden_dim', 'width')}") from error


def _nearest_width(arm: Arm, params: float) -> int:
    counts = {}
    for width in arm.recipe.widths:
        counts[width] = arm.recipe.rules.shape(width).params
        if counts[width] > params:
            break
    width = min(counts, key=lambda width: abs(math.log(counts[width] / params)))
    if not min(counts.values()) / _REACH <= params <= max(counts.values()) * _REACH:
        raise LadderError(
            f"targets: the recipe cannot reach {params:g} parameters. Its nearest model, of width {width}, has "
            f"{counts[width]:,}. Give `width` in place of `params`, or choose another recipe."
        )
    return width
