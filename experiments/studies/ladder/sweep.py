"""The IsoFLOP sweep as a grid: at each budget, several sizes of model that all cost that much."""

from collections import Counter
from collections.abc import Iterator, Sequence

from marin_scaling import CandidateConfig, fit_scaling_laws, next_candidate

from experiments.runs import Lab, Measured, Rounds, Variant
from experiments.studies.scope import Scope


def grid(lab: Lab, scope: Scope, variant: Variant) -> Rounds[list[Measured]]:
    """The likeliest sizes, and then more for each budget whose minimum is not bracketed, up to `extra_sizes`."""
    measured = yield from lab.measuring("Sweep", scope.grid_runs(variant), variant.scoring)
    added: Counter[float] = Counter()
    while measured and not variant.recipe.base and not mostly_diverged(measured):
        sizes = [
            (flops, size) for flops, size in _next_sizes(variant, measured) if added[flops] < scope.sweep.extra_sizes
        ]
        if not sizes:
            break
        added.update(flops for flops, _ in sizes)
        runs = [run for flops, size in sizes for run in scope.sweep_runs(variant, flops, size)]
        measured += yield from lab.measuring("More sizes, to bracket each minimum", runs, variant.scoring)
    return measured


def mostly_diverged(measured: Sequence[Measured]) -> bool:
    return 2 * sum(bool(each.result.divergence) for each in measured) > len(measured)


def _next_sizes(variant: Variant, measured: Sequence[Measured]) -> Iterator[tuple[float, CandidateConfig]]:
    """One further size for each budget that lacks a minimum, where the recipe has one."""
    for budget in fit_scaling_laws(each.record(variant.scoring.metric) for each in measured).budgets[variant.name]:
        if size := next_candidate(budget, variant.recipe.candidates(budget.flops)):
            yield budget.flops, size
