"""From one variant's sweep to its law, and to a model and a forecast for each target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from marin_scaling import (
    AccuracyForecast,
    CandidateConfig,
    ChosenModel,
    IsoFlopRecord,
    ModelForecast,
    ScalingError,
    ScalingFit,
    Serving,
    fit_scaling_laws,
    forecast_accuracy,
    forecast_law,
    forecast_models,
    serving_model,
)

from experiments.errors import LadderError
from experiments.runs import Lab, Rounds, Variant, together
from experiments.studies.ladder.analysis import Analysis, analysis_step
from experiments.studies.ladder.extra_runs import Supply, measure_long_runs, repeating_runs
from experiments.studies.ladder.from_base import forecasting_tokens
from experiments.studies.ladder.result import MOST_EPOCHS, TargetResult, VariantLadder
from experiments.studies.ladder.sweep import mostly_diverged
from experiments.studies.scope import Scope, expected_size
from experiments.studies.settings import Target
from experiments.studies.study import State

# With repeated text, a budget may buy any size that has between these multiples of the optimal tokens.
_FEWEST_TOKENS, _MOST_TOKENS = 1 / 8, 4


def forecasting(lab: Lab, state: State, ladder: VariantLadder) -> Rounds[VariantLadder]:
    """Only the baseline must give a law. A variant without one is still compared with it, run by run."""
    scope, variant = state.scope, ladder.variant
    available = state.available(variant)
    supply = Supply(variant.data.shares if available else {}, available)
    if variant.recipe.base or not scope.has_a_forecast:
        ladder = _with_targets(ladder, [_unforecast(scope, variant, target) for target in scope.targets])
        return (yield from forecasting_tokens(lab, ladder, supply)) if ladder.sweep and ladder.targets else ladder
    if problem := _why_no_law(scope, ladder):
        if variant is state.variants[0]:
            raise LadderError(problem)
        sized = [_unforecast(scope, variant, target) for target in scope.targets if not target.flops]
        if len(sized) < len(scope.targets):
            problem += "\nIts targets that are budgets are not trained."
        return _with_targets(replace(ladder, notes=[*ladder.notes, problem]), sized)

    records = sorted(ladder.sweep_records, key=lambda record: (record.budget, record.params, record.seed))
    rows = tuple(replace(record, tasks=()) for record in records)
    analysis = yield from lab.computing(
        "Fit the law", analysis_step(variant, scope, lambda _: rows, ladder.has_climbed)
    )
    targets = [_by_the_law(scope, variant, target, analysis, supply) for target in scope.targets]
    ladder = replace(ladder, analysis=analysis)
    # A model to serve is sized twice: first to choose the long runs that it needs, and then with what they show.
    expected = yield from together(_sized_to_serve(lab, scope, ladder, target, supply) for target in targets)
    ladder = yield from _measuring_extra_runs(lab, ladder, expected, supply)
    targets = list((yield from together(_sized_to_serve(lab, scope, ladder, target, supply) for target in targets)))

    for index, target in enumerate(targets):
        if not target.forecast or _repeats_much(ladder, target, supply):
            targets[index] = yield from _by_the_surface(lab, scope, ladder, target, supply)
    if targets and variant.scoring.tasks and ladder.sweep:
        accuracies = yield from lab.fitting(
            "Forecast the tasks",
            f"forecasts-of-tasks/{variant.name}",
            forecast_tasks,
            records=tuple(ladder.records),
            models=tuple(supply.model(target.size) for target in targets),
            chance=ladder.chance,
        )
        targets = [replace(target, accuracy=accuracy) for target, accuracy in zip(targets, accuracies, strict=True)]
    notes = [*ladder.notes, *(note for target in targets for note in _warnings(ladder, target))]
    targets = [replace(target, is_a_test=_is_beyond_the_fit(target, ladder.records)) for target in targets]
    return _with_targets(replace(ladder, notes=notes), targets)


def forecast_sizes(records: Sequence[IsoFlopRecord], models: Sequence[ChosenModel]) -> list[ModelForecast]:
    return forecast_models(records, models)


def choose_serving(records: Sequence[IsoFlopRecord], flops: float, served: float, **options: Any) -> Serving:
    return serving_model(records, flops, served, **options)


def forecast_tasks(
    records: Sequence[IsoFlopRecord], models: Sequence[ChosenModel], chance: dict[str, float]
) -> list[AccuracyForecast]:
    return list(forecast_accuracy(records, models, chance=chance))


def _with_targets(ladder: VariantLadder, targets: Sequence[TargetResult]) -> VariantLadder:
    return replace(ladder, targets=sorted(targets, key=lambda target: target.flops))


def _of_size(scope: Scope, variant: Variant, target: Target, size: CandidateConfig) -> TargetResult:
    return TargetResult(target, size, scope.target_runs(variant, target, size), variant.scoring.metric)


def _unforecast(scope: Scope, variant: Variant, target: Target) -> TargetResult:
    return _of_size(scope, variant, target, expected_size(variant, target))


def _by_the_law(scope: Scope, variant: Variant, target: Target, analysis: Analysis, supply: Supply) -> TargetResult:
    """The law of optimal runs covers a budget. A chosen size gets no forecast yet."""
    if not target.flops:
        return _unforecast(scope, variant, target)
    prediction = next(each for each in analysis.predictions if each.forecast.flops == target.flops)
    recipe, optimal = variant.recipe, prediction.forecast
    width = prediction.candidate.model_config.hidden_dim
    size = recipe.rules.candidate(width, target.flops, recipe.seq_len, target.batch_size)
    own, repeats = prediction.of_candidate or optimal, supply.most_epochs(size.tokens) > 1
    forecast = ModelForecast(
        size.params, size.tokens, None, size.flops, own.loss, own.low, own.high, assumes_fresh_text=repeats
    )
    return replace(_of_size(scope, variant, target, size), forecast=forecast, optimal_params=optimal.params)


def _sized_to_serve(
    lab: Lab, scope: Scope, ladder: VariantLadder, optimal: TargetResult, supply: Supply
) -> Rounds[TargetResult]:
    recipe, asked = ladder.variant.recipe, optimal.target
    if not asked.serve_tokens:
        return optimal
    widths = {recipe.rules.shape(width).params: width for width in recipe.widths}
    serving = yield from lab.deciding(
        "Choose the model to serve",
        f"serving/{ladder.name}",
        choose_serving,
        tuple(ladder.records),
        asked.flops,
        asked.serve_tokens,
        sizes=tuple(params for params in widths if params <= optimal.size.params),
        unique_tokens=sum(supply.available.values()) or None,
    )
    size = recipe.sized(widths[round(serving.params)], serving.tokens, asked.batch_size)
    return replace(_of_size(scope, ladder.variant, asked, size), serving=serving)


def _by_the_surface(
    lab: Lab, scope: Scope, ladder: VariantLadder, target: TargetResult, supply: Supply
) -> Rounds[TargetResult]:
    """Forecasts a chosen size, or a budget whose text repeats. That budget buys the size with the best forecast."""
    recipe, asked = ladder.variant.recipe, target.target
    sizes = [target.size]
    for other in recipe.candidates(asked.budget) if asked.budget else ():
        size = recipe.rules.candidate(other.model_config.hidden_dim, target.flops, recipe.seq_len, asked.batch_size)
        if size != target.size and _FEWEST_TOKENS < size.tokens / target.size.tokens < _MOST_TOKENS:
            sizes.append(size)
    forecasts = yield from (lab.deciding if len(sizes) > 1 else lab.fitting)(
        "Forecast the target",
        f"forecasts-of-sizes/{ladder.name}",
        forecast_sizes,
        records=tuple(ladder.records),
        models=tuple(map(supply.model, sizes)),
    )
    forecast = min(forecasts, key=lambda each: each.loss)
    size = next(size for size in sizes if size.params == forecast.params)
    return replace(_of_size(scope, ladder.variant, asked, size), forecast=forecast, serving=target.serving)


def _measuring_extra_runs(
    lab: Lab, ladder: VariantLadder, targets: Sequence[TargetResult], supply: Supply
) -> Rounds[VariantLadder]:
    variant, analysis = ladder.variant, ladder.analysis
    assert analysis
    long_runs = []
    if ladder.sweep and (sizes := [target.size for target in targets if not target.target.budget]):
        law = ScalingFit(analysis.alpha, analysis.A)
        long_runs = yield from measure_long_runs(lab, variant, ladder.sweep, law, sizes)
    on_fresh_text = [*ladder.sweep, *long_runs]
    repeating = [target for target in targets if _repeats_much(ladder, target, supply)]
    runs = [run for target in repeating for run in repeating_runs(on_fresh_text, supply, target.size)]
    repeats = yield from lab.measuring("Small runs that repeat their text", runs, variant.scoring)
    known = {each.trial.training for each in on_fresh_text}
    new = {each.trial.training: each for each in repeats if each.trial.training not in known}
    return replace(ladder, extra_runs=[*long_runs, *new.values()])


def _repeats_much(ladder: VariantLadder, target: TargetResult, supply: Supply) -> bool:
    """Only a sweep of the ladder's own has runs that can be trained again on less text."""
    return bool(ladder.sweep) and supply.most_epochs(target.size.tokens) > MOST_EPOCHS


def _why_no_law(scope: Scope, ladder: VariantLadder) -> str | None:
    name, sweep = ladder.name, ladder.sweep
    if scope.sweep.table:
        return None
    if mostly_diverged(sweep):
        count = sum(bool(each.result.divergence) for each in sweep)
        return (
            f"{count} of the {len(sweep)} runs of {name!r} diverged, so they give no law. The learning rate "
            "is probably too high. Lower `learning_rate` and `adam_lr` in `overrides`, or add [tune]."
        )
    laws = fit_scaling_laws(ladder.records)
    if name in laws.scaling_fits or (ladder.has_climbed and _has_a_climbed_law(ladder.records)):
        return None
    key = "sweep.max_flops" if ladder.has_climbed else "sweep.extra_sizes"
    remedy = f"Raise {key}, widen recipe.overrides.widths, or move the budgets. Finished runs are kept."
    return "\n".join([f"The runs of {name!r} give no law.", *laws.warnings[name], remedy])


def _has_a_climbed_law(records: Sequence[IsoFlopRecord]) -> bool:
    try:
        forecast_law(records)
    except ScalingError:
        return False
    return True


def _is_beyond_the_fit(target: TargetResult, fitted: Sequence[IsoFlopRecord]) -> bool:
    if target.target.budget:
        return target.flops > max(each.budget or each.flops for each in fitted)
    run = target.runs[0]
    return any(
        getattr(run, size) > max(getattr(each, size) for each in fitted) for size in ("flops", "params", "tokens")
    )


def _warnings(ladder: VariantLadder, target: TargetResult) -> Iterator[str]:
    yield from target.forecast.warnings if target.forecast else ()
    depths, depth = {each.run.model.num_layers for each in ladder.sweep}, target.runs[0].model.num_layers
    if len(depths) == 1 and depth not in depths:
        yield (
            f"The target of {target.flops:.3g} FLOPs has {depth} layers, and every model of the sweep has "
            f"{min(depths)}. A law cannot foresee a kind of model that its sweep lacks."
        )
