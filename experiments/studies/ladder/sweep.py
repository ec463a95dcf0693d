"""The IsoFLOP sweep: at each budget, several sizes of model that all cost that much."""

from collections import Counter
from collections.abc import Iterator, Sequence

from marin_scaling import CandidateConfig, fit_scaling_laws, next_candidate

from experiments.errors import LadderError
from experiments.runs import Arm, Lab, Measured, Rounds, Run
from experiments.studies.ladder.settings import Sweep

# Below this ratio of the largest budget to the smallest, one size's error decides the law.
_LEAST_SPAN = 1.5


def check_budgets(arm: Arm, budgets: Sequence[float]) -> None:
    for budget in budgets:
        check_sizes(arm, "budgets", budget, least=3)


def check_span(budgets: Sequence[float]) -> None:
    if budgets and (span := max(budgets) / min(budgets)) < _LEAST_SPAN:
        raise LadderError(
            f"budgets: they are too close together to give a law. The largest is {span:.2g} times the smallest, and "
            f"must be at least {_LEAST_SPAN}. Ten times or more is usual."
        )


def check_sizes(arm: Arm, key: str, budget: float, least: int) -> None:
    """A budget that the recipe cannot serve must fail now, and not after the sweep."""
    recipe = arm.recipe
    if (count := len(recipe.candidates(budget))) >= least:
        return
    served = [flops for half in range(10, 54) if len(recipe.candidates(flops := 10 ** (half / 2))) >= least]
    remedy = (
        f"It serves budgets from about {served[0]:.0e} to {served[-1]:.0e}. Move the budget, or c" if served else "C"
    )
    raise LadderError(
        f"{key}: the recipe has {count} model size{'s' * (count != 1)} for {budget:g} FLOPs with a vocabulary of "
        f"{recipe.heuristic.vocab_size:,}, and this needs {least}. {remedy}hoose another recipe or other widths."
    )


def sweep_runs(arm: Arm, budget: float, candidate: CandidateConfig, settings: Sweep) -> list[Run]:
    return [arm.run(candidate, "sweep", budget=budget, seed=seed) for seed in settings.all_seeds]


def grid_runs(arm: Arm, budgets: Sequence[float], settings: Sweep) -> list[Run]:
    """The runs that a grid starts with."""
    return [
        run
        for budget in budgets
        for candidate in arm.recipe.likeliest(budget, settings.sizes)
        for run in sweep_runs(arm, budget, candidate, settings)
    ]


def grid(lab: Lab, arm: Arm, budgets: Sequence[float], settings: Sweep) -> Rounds[list[Measured]]:
    """Then further sizes, while a budget's minimum is not bracketed and its allowance lasts."""
    measured = yield from lab.measuring("Sweep", grid_runs(arm, budgets, settings), arm.scoring)
    added: Counter[float] = Counter()
    while measured and not mostly_diverged(measured):
        repairs = [(flops, size) for flops, size in _repairs(arm, measured) if added[flops] < settings.extra_sizes]
        if not repairs:
            break
        added.update(flops for flops, _ in repairs)
        runs = [run for flops, candidate in repairs for run in sweep_runs(arm, flops, candidate, settings)]
        measured += yield from lab.measuring(
            "More sizes, for budgets whose minimum is not bracketed", runs, arm.scoring
        )
    return measured


def mostly_diverged(measured: Sequence[Measured]) -> bool:
    return 2 * sum(bool(each.result.divergence) for each in measured) > len(measured)


def _repairs(arm: Arm, measured: Sequence[Measured]) -> Iterator[tuple[float, CandidateConfig]]:
    """One further size for each budget that lacks a minimum, where the recipe has one."""
    for budget in fit_scaling_laws(each.record(arm.scoring.metric) for each in measured).budgets[arm.name]:
        if candidate := next_candidate(budget, arm.recipe.candidates(budget.flops)):
            yield budget.flops, candidate
