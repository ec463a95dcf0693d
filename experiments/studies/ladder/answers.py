"""A ladder's answers: what its largest target will reach, on held-out text and on the tasks."""

import math
from collections.abc import Iterator, Sequence

from experiments.runs import Measured
from experiments.studies.ladder.plots import Scatter, law_plot, loss_curves, loss_plot, run_points
from experiments.studies.ladder.result import TargetResult, TaskResult, VariantLadder
from experiments.studies.sections import UNITS, Plot, Section


def target_answers(ladders: Sequence[VariantLadder]) -> Iterator[Section]:
    baseline, target = ladders[0], ladders[0].targets[-1]
    whose = f" for {baseline.name}" if len(ladders) > 1 else ""
    run, forecast, unit = target.runs[0], target.forecast, UNITS[target.metric]
    model = f"A model of {run.params:,} parameters (width {run.width}), trained on {run.tokens:,.0f} tokens,"
    plot: Plot
    if forecast:
        question = f"What will {target.flops:.3g} FLOPs reach{whose}?"
        caveat = ", assuming fresh text although it repeats some" if forecast.assumes_fresh_text else ""
        sentence = f"{model} is forecast to score {forecast.loss:.4f}{caveat}{_how_it_went(target)}."
        if serving := target.serving:
            sentence += (
                f" Against the optimal model for {target.target.flops:.3g} FLOPs, it saves {serving.saving:.0%} of the "
                f"compute in training and serving together ({serving.saving_low:.0%} to {serving.saving_high:.0%})."
            )
        number = f"{forecast.loss:.3f} {unit} ({forecast.low:.3f} to {forecast.high:.3f})"
        plot = law_plot(ladders) if target.optimal_params else loss_plot(ladders)
        yield Section("answer", question, sentence, number=number, plots=(plot,))
    elif target.measured:
        question = f"What did {target.flops:.3g} FLOPs reach{whose}?"
        sentence = f"{model} diverged." if target.observed is None else f"{model} scored {target.observed:.4f} {unit}."
        plot = loss_curves(ladders, with_sweep=False)
        yield Section("answer", question, sentence, number=_observed_number(target), plots=(plot,))
    if tasks := list(baseline.variant.scoring.tasks):
        yield from _task_answer(ladders, tasks)


def _how_it_went(target: TargetResult) -> str:
    forecast, observed = target.forecast, target.observed
    if not forecast or not target.measured:
        return ""
    if observed is None:
        return ", but it diverged"
    if not target.is_a_test:
        return f"; it scored {observed:.4f}, which is no test, since the law was fitted to runs that reach as far"
    where = "inside" if forecast.low <= observed <= forecast.high else "OUTSIDE"
    return f"; it scored {observed:.4f} ({observed / forecast.loss - 1:+.1%}), {where} the interval"


def _observed_number(target: TargetResult) -> str:
    losses = [loss for loss in target.losses.values() if math.isfinite(loss)]
    if not losses:
        return "Diverged"
    spread = f"{min(losses):.3f} to {max(losses):.3f} over {len(losses)} seeds" if len(losses) > 1 else "one seed"
    return f"{target.observed:.3f} {UNITS[target.metric]} ({spread})"


def law_answer(ladders: Sequence[VariantLadder]) -> Section:
    analysis = ladders[0].analysis
    assert analysis
    sentence = f"The optimal tokens are {analysis.A:.3g} x FLOPs^{analysis.alpha:.3f}. Add `targets` for a forecast."
    bracketed = f"{sum(budget.bracketed for budget in analysis.budgets)} of {len(analysis.budgets)} budgets bracketed"
    number = f"Exponent {analysis.alpha:.2f} ({bracketed})"
    return Section("answer", "How should compute be spent?", sentence, number=number, plots=(law_plot(ladders),))


def _task_answer(ladders: Sequence[VariantLadder], tasks: Sequence[str]) -> Iterator[Section]:
    result = ladders[0].targets[-1].task(tasks)
    subject = f"Accuracy on {tasks[0]}" if len(tasks) == 1 else f"The mean accuracy on {len(tasks)} tasks"
    if result.forecast is not None:
        outcome = "" if result.observed is None else f", and the trained model scored {result.observed:.1%}"
        sentence, number = f"{subject} is forecast at {result.forecast:.1%}{outcome}.", task_forecast(result)
    elif result.observed is not None:
        sentence, number = f"{subject} is {result.observed:.1%}; there was no forecast.", f"{result.observed:.1%}"
    else:
        return

    def accuracy(measured: Measured) -> float:
        return 100 * sum(measured.tasks[name].accuracy for name in tasks) / len(tasks)

    forecasts = []
    for index, target in ((index, target) for index, each in enumerate(ladders) for target in each.targets):
        if (own := target.task(tasks)).forecast is not None and own.low is not None and own.high is not None:
            forecasts.append((index, (target.flops, 100 * own.forecast, 100 * own.low, 100 * own.high)))
    plot = Scatter(run_points(ladders, accuracy), tuple(forecasts), "Accuracy (%)")
    yield Section("answer", "How well will it do on the tasks?", sentence, number=number, plots=(plot,))


def task_forecast(result: TaskResult) -> str:
    return f"{result.forecast:.1%} ({result.low:.1%} to {result.high:.1%})"
