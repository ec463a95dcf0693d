"""The two halves of a ladder: sweep and forecast, and then train the targets that test the forecast."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from marin_scaling import compare_seeds

from experiments.errors import LadderError
from experiments.runs import Lab, Measured, Rounds, Variant, together
from experiments.studies.ladder.climb import check_max_flops, climb, will_climb
from experiments.studies.ladder.forecast import forecasting
from experiments.studies.ladder.from_base import check_token_sweep, scoring_positions, scoring_the_base
from experiments.studies.ladder.report import ladder_sections
from experiments.studies.ladder.result import VariantLadder
from experiments.studies.ladder.sweep import grid
from experiments.studies.scope import Scope, expected_size, require_sizes
from experiments.studies.sections import AnySection
from experiments.studies.study import Expected, State, Study

# With fewer, rounding to whole steps can miss a budget by more than 1%.
_FEWEST_STEPS = 50
# Below this ratio of the largest budget to the smallest, one size's error decides the law.
_LEAST_SPAN = 1.5


@dataclass(frozen=True)
class LadderResult:
    ladders: Sequence[VariantLadder]
    """The baseline's comes first."""

    @property
    def measured(self) -> list[Measured]:
        return [each for ladder in self.ladders for each in ladder.measured]

    def sections(self) -> Iterable[AnySection]:
        return ladder_sections(self.ladders)

    def as_json(self) -> dict[str, Any]:
        by_name = {ladder.name: ladder.as_json() for ladder in self.ladders}
        baseline = by_name[self.ladders[0].name]
        return {"mixtures": by_name, "budgets": baseline["budgets"], "target": (baseline["targets"] or [None])[-1]}


class SweepAndForecast(Study[None]):
    stage = "forecast"
    json_if_not_asked: ClassVar = {"mixtures": {}, "budgets": [], "target": None}

    def check(self, state: State) -> None:
        scope = state.scope
        for variant in state.variants:
            with scope.naming(variant.name):
                if variant.recipe.base:
                    check_token_sweep(scope, variant, _sweeps_sizes(state))
                    continue
                for budget in scope.budgets:
                    require_sizes(variant, "budgets", budget, least=3)
                check_max_flops(scope, variant)
        if scope.budgets and (span := max(scope.budgets) / min(scope.budgets)) < _LEAST_SPAN:
            raise LadderError(
                f"budgets: they are too close together to give a law. The largest is {span:.2g} times the smallest, "
                f"and must be at least {_LEAST_SPAN}. Ten times or more is usual."
            )

    def expected(self, state: State) -> Expected:
        scope, notes = state.scope, []
        climbs = scope.sweep.strategy == "climb"
        sweeps_sizes = scope.budgets and _sweeps_sizes(state)
        if sweeps_sizes and climbs:
            notes.append("A climb chooses its runs round by round, and usually trains far fewer than the grid.")
        elif sweeps_sizes and scope.sweep.extra_sizes:
            notes.append(f"A budget whose minimum is not bracketed gets up to {scope.sweep.extra_sizes} more runs.")
        if sweeps_sizes and any(not target.budget for target in scope.targets):
            notes.append(
                "A target of a chosen size may add long runs of small models, for up to a quarter of its cost."
            )
        if any(target.serve_tokens for target in scope.targets):
            notes.append("A model to serve will be smaller than the one shown, and cost more to train.")
        runs = [(variant, run) for variant in state.variants for run in scope.grid_runs(variant)]
        return Expected(runs, notes, is_provisional=climbs)

    def rounds(self, lab: Lab, state: State) -> Rounds[State]:
        swept = yield from together(_sweeping(lab, state.scope, variant) for variant in state.variants)
        ladders = yield from together(forecasting(lab, state, ladder) for ladder in swept)
        return state.adding(LadderResult(ladders))


class TrainTargets(Study[None]):
    """It comes after the forecast and the verdicts, so those are in the store before the runs that test them start."""

    def is_asked(self, state: State) -> bool:
        return bool(state.scope.targets)

    def check(self, state: State) -> None:
        for variant in state.variants:
            with state.scope.naming(variant.name):
                _check_targets(state.scope, variant)

    def expected(self, state: State) -> Expected:
        scope = state.scope
        if forecast := state.result(LadderResult):
            targets = [(ladder.variant, target) for ladder in forecast.ladders for target in ladder.targets]
            return Expected([(variant, run) for variant, target in targets for run in target.runs])
        runs = [(variant, run) for variant in state.variants for run in scope.expected_target_runs(variant)]
        by_law = scope.has_a_forecast and _sweeps_sizes(state)
        return Expected(runs, is_provisional=by_law and any(target.flops for target in scope.targets))

    def rounds(self, lab: Lab, state: State) -> Rounds[State]:
        forecast = state.result(LadderResult)
        assert forecast
        baseline, *others = yield from together(_training(lab, ladder) for ladder in forecast.ladders)
        return state.adding(LadderResult([baseline, *(_against(baseline, each, len(others)) for each in others)]))


def _sweeps_sizes(state: State) -> bool:
    return not all(variant.recipe.base for variant in state.variants)


def _sweeping(lab: Lab, scope: Scope, variant: Variant) -> Rounds[VariantLadder]:
    if will_climb(scope, variant):
        return VariantLadder(variant, (yield from climb(lab, scope, variant)), has_climbed=True)
    notes = []
    if scope.sweep.strategy == "climb":
        notes.append("There are too few budgets for a climb to save anything, so the sweep is a grid.")
    before = yield from scoring_the_base(lab, variant)
    return VariantLadder(variant, (yield from grid(lab, scope, variant)), notes=notes, before=before)


def _training(lab: Lab, ladder: VariantLadder) -> Rounds[VariantLadder]:
    scoring = ladder.variant.scoring
    measured = yield from together(lab.measuring("Targets", target.runs, scoring) for target in ladder.targets)
    trained = [replace(target, measured=own) for target, own in zip(ladder.targets, measured, strict=True)]
    return replace(ladder, targets=(yield from together(scoring_positions(lab, ladder.variant, t) for t in trained)))


def _against(baseline: VariantLadder, ladder: VariantLadder, comparisons: int) -> VariantLadder:
    targets = []
    for own in ladder.targets:
        partner = next(each for each in baseline.targets if each.target == own.target)
        targets.append(replace(own, against_baseline=compare_seeds(partner.losses, own.losses, comparisons)))
    return replace(ladder, targets=targets)


def _check_targets(scope: Scope, variant: Variant) -> None:
    for target in scope.targets:
        size, seq_len = expected_size(variant, target), variant.recipe.seq_len
        if target.serve_tokens and (variant.recipe.base or not scope.has_a_forecast):
            raise LadderError("targets: `serve_tokens` needs a sweep of several sizes. Give `budgets`, and no `init`.")
        if target.batch_size and size.train_steps < _FEWEST_STEPS:
            raise LadderError(
                f"targets: a batch_size of {target.batch_size:,} leaves {size.train_steps} of at least {_FEWEST_STEPS} "
                f"steps for {size.flops:.3g} FLOPs. It counts rows of {seq_len:,} tokens, and not tokens."
            )
        if target.tokens and target.tokens < (least := size.batch_size * seq_len):
            raise LadderError(f"targets: {target.tokens:g} tokens are less than one step, which takes {least:,}.")
