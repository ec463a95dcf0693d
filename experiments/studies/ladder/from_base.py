"""What differs in a ladder that starts from a model: its scores before, and a forecast along the tokens alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

from marin_scaling import ChosenModel, IsoFlopRecord, ModelForecast, forecast_longer

from experiments.errors import LadderError
from experiments.runs import Lab, Round, Rounds, Variant
from experiments.runs.scoring_steps import Scorer, base_scorer
from experiments.runs.steps import trained_weights
from experiments.studies.ladder.extra_runs import Supply
from experiments.studies.ladder.result import Before, TargetResult, VariantLadder
from experiments.studies.scope import Scope, require_sizes

_FEWEST_LENGTHS = 3


def check_token_sweep(scope: Scope, variant: Variant, others_sweep_sizes: bool) -> None:
    of_sizes = {"table", "strategy"} | (set() if others_sweep_sizes else {"sizes", "extra_sizes", "expected"})
    if keys := sorted(scope.sweep.model_dump(include=of_sizes, exclude_defaults=True)):
        raise LadderError(f"sweep.{keys[0]}: `init` gives the model's size, so there is none to search for.")
    for budget in scope.budgets:
        require_sizes(variant, "budgets", budget, least=1)
    if scope.budgets and len({run.tokens for run in scope.grid_runs(variant)}) < _FEWEST_LENGTHS:
        raise LadderError("budgets: in whole steps, they buy fewer than 3 lengths of run. Spread them further.")


def scoring_the_base(lab: Lab, variant: Variant) -> Rounds[Before | None]:
    if variant.recipe.base is None:
        return None
    run = variant.any_run()
    scorer = base_scorer(run, variant.scoring, lab.resources(run))
    text, tasks = scorer.on_text(), {name: scorer.on_task(name) for name in variant.scoring.tasks}
    positions = [scorer.by_position()] if run.changes_context else []
    yield Round("Score the base model", steps=[text, *tasks.values(), *positions])
    on_tasks = {name: score for name, step in tasks.items() if (score := lab.result(step).score)}
    return Before(lab.result(text), on_tasks, lab.result(positions[0]) if positions else ())


def scoring_positions(lab: Lab, variant: Variant, target: TargetResult) -> Rounds[TargetResult]:
    """Of the target's first seed, where its context is not the base's."""
    if not (target.finished and target.runs[0].changes_context):
        return target
    run, training = target.finished[0].run, target.finished[0].trial.training
    scorer = Scorer(run, trained_weights(run, training), variant.scoring, lab.resources(run), run.folder_name)
    step = scorer.by_position()
    yield Round("Score by position", steps=[step])
    return replace(target, by_position=lab.result(step))


def forecasting_tokens(lab: Lab, ladder: VariantLadder, supply: Supply) -> Rounds[VariantLadder]:
    records = sorted(ladder.records, key=lambda record: (record.tokens, record.seed))
    if len({record.tokens for record in records if math.isfinite(record.metric)}) < _FEWEST_LENGTHS:
        note = "Too many runs diverged for a forecast. Lower the rates in `overrides`, or add [tune]."
        return replace(ladder, notes=[*ladder.notes, note])
    forecasts = yield from lab.fitting(
        "Forecast the targets",
        f"forecasts-of-tokens/{ladder.name}",
        forecast_tokens,
        records=tuple(records),
        models=tuple(supply.model(target.size) for target in ladder.targets),
    )
    targets = [
        replace(target, forecast=forecast, is_a_test=target.size.tokens > records[-1].tokens)
        for target, forecast in zip(ladder.targets, forecasts, strict=True)
    ]
    notes = [note for forecast in forecasts for note in forecast.warnings]
    return replace(ladder, targets=targets, notes=[*ladder.notes, *notes])


def forecast_tokens(records: Sequence[IsoFlopRecord], models: Sequence[ChosenModel]) -> list[ModelForecast]:
    return forecast_longer(records, models)
