"""A ladder's sections of the report: what the largest target will reach, and then each variant's targets and runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from experiments.runs import Measured
from experiments.studies.ladder.answers import law_answer, target_answers, task_forecast
from experiments.studies.ladder.plots import law_diagnostics, loss_curves
from experiments.studies.ladder.result import TargetResult, VariantLadder, source_means
from experiments.studies.sections import METRIC_NAMES, AnySection, Row, Section, parameters, table, warnings_section
from experiments.wording import counted


def ladder_sections(ladders: Sequence[VariantLadder]) -> Iterator[AnySection]:
    baseline = ladders[0]
    if baseline.targets:
        yield from target_answers(ladders)
    elif baseline.analysis:
        yield law_answer(ladders)
    if rows := [_labelled(ladders, ladder, row) for ladder in ladders for row in _before_and_after(ladder)]:
        text = f"{METRIC_NAMES[baseline.variant.scoring.metric]}, and the accuracy on each task."
        yield Section("result", "Before and after", text, table=table(rows))
    if rows := [_labelled(ladders, ladder, row) for ladder in ladders for row in _position_rows(ladder)]:
        text = "Nats for each token, by its position in its document. Positions that no document reaches are left out."
        yield Section("result", "Loss by position", text, table=table(rows))
    yield from warnings_section(_whose({each.name: each.warnings for each in ladders}))
    if fit_notes := _whose({each.name: each.analysis.warnings if each.analysis else () for each in ladders}):
        yield Section("result", "Notes on the fit", "\n\n".join(fit_notes))
    targets = [(ladder, target) for ladder in ladders for target in ladder.targets]
    if targets:
        rows = [_labelled(ladders, ladder, _target_row(target)) for ladder, target in targets]
        yield Section("result" if len(rows) > 1 else "detail", "Targets", table=table(rows))
    if rows := [_labelled(ladders, ladder, row) for ladder, target in targets for row in _task_rows(ladder, target)]:
        yield Section("result", "Tasks", "Accuracy, with the forecast's 95% interval.", table=table(rows))
    if baseline.analysis:
        yield law_diagnostics(ladders)
    if any(ladder.measured for ladder in ladders):
        yield from _run_sections(ladders)


def _run_sections(ladders: Sequence[VariantLadder]) -> Iterator[Section]:
    metric = ladders[0].variant.scoring.metric
    runs = [(ladder, each) for ladder in ladders for each in sorted(ladder.measured, key=_by_cost)]
    curves = replace(loss_curves(ladders, with_sweep=True), inches=(8.0, 3.7))
    rows = [_labelled(ladders, ladder, _run_row(each, metric)) for ladder, each in runs]
    yield Section("detail", "Runs", "Sweep runs are faint, and targets are bold.", table=table(rows), plots=(curves,))
    rows = [_labelled(ladders, ladder, _score_row(each, metric)) for ladder, each in runs]
    text = f"{METRIC_NAMES[metric]}. A run's score is the mean over its sources."
    if any(len(each.scores.sources) > 1 or each.tasks for _, each in runs):
        yield Section("detail", "Each source's score", text, table=table(rows))
    rows = [_labelled(ladders, ladder, row) for ladder in ladders for row in _source_rows(ladder)]
    yield Section("detail", "What the longest run read", table=table(rows))


def _by_cost(measured: Measured) -> tuple[float, int]:
    return measured.run.budget or measured.run.flops, measured.run.params


def _labelled(ladders: Sequence[VariantLadder], ladder: VariantLadder, row: Row) -> Row:
    return {"Variant": ladder.name, **row} if len(ladders) > 1 else row


def _whose(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Each note once, after the names of the variants that have it, unless all do."""
    owners = {note: [name for name in notes if note in notes[name]] for own in notes.values() for note in own}
    return [note if len(names) == len(notes) else f"{', '.join(names)}: {note}" for note, names in owners.items()]


def _target_row(target: TargetResult) -> Row:
    run, forecast = target.runs[0], target.forecast
    observed = "diverged" if target.observed is None else f"{target.observed:.4f}"
    return {
        "FLOPs": f"{target.flops:.3g}",
        "Width": run.width,
        "Layers": run.model.num_layers,
        "Parameters": parameters(run),
        "Tokens": f"{run.tokens:,.0f}",
        "Forecast": f"{forecast.loss:.4f} ({forecast.low:.4f} to {forecast.high:.4f})" if forecast else "",
        "Observed": observed if target.measured else "",
        "Caveat": "assumes fresh text" if forecast and forecast.assumes_fresh_text else "",
    }


def _before_and_after(ladder: VariantLadder) -> Iterator[Row]:
    """Of each trained target, or else of each budget."""
    before, metric = ladder.before, ladder.variant.scoring.metric
    if before is None:
        return
    measured = [each for target in ladder.targets for each in target.measured] or ladder.sweep
    finished = [each for each in measured if not each.result.divergence]
    for tokens in sorted({each.run.tokens for each in finished}):
        runs, length = [each for each in finished if each.run.tokens == tokens], {"Tokens": f"{tokens:,}"}
        for name, after in source_means(runs, metric).items():
            was = getattr(before.scores.sources[name], metric)
            cells = {"Before": f"{was:.4f}", "After": f"{after:.4f}", "Change": f"{after / was - 1:+.1%}"}
            yield length | {"Scored on": name} | cells
        for name, score in before.tasks.items():
            was, after = score.accuracy, fmean(each.tasks[name].accuracy for each in runs)
            cells = {"Before": f"{was:.1%}", "After": f"{after:.1%}", "Change": f"{100 * (after - was):+.1f} points"}
            yield length | {"Scored on": name} | cells


def _position_rows(ladder: VariantLadder) -> Iterator[Row]:
    if ladder.before and ladder.targets and (after := ladder.targets[-1].by_position):
        for was, now in zip(ladder.before.by_position, after, strict=True):
            losses = {"Before": f"{was.loss:.4f}", "After": f"{now.loss:.4f}"}
            yield {"Source": now.source, "Positions": f"{now.start:,} to {now.stop - 1:,}"} | losses


def _task_rows(ladder: VariantLadder, target: TargetResult) -> Iterator[Row]:
    tasks = list(ladder.variant.scoring.tasks)
    groups = {name: [name] for name in tasks} | ({f"Mean of {counted(len(tasks), 'task')}": tasks} if tasks[1:] else {})
    for name, among in groups.items():
        result = target.task(among)
        yield {
            "FLOPs": f"{target.flops:.3g}",
            "Task": name,
            "Forecast": result.reason or "" if result.forecast is None else task_forecast(result),
            "Observed": "" if result.observed is None else f"{result.observed:.1%}",
        }


def _run_row(measured: Measured, metric: str) -> Row:
    run = measured.run
    return {
        "Run": run.name,
        "Role": run.role,
        "Width": run.width,
        "Layers": run.model.num_layers,
        "Parameters": parameters(run),
        "Tokens": f"{run.tokens:,}",
        "Tokens in a batch": f"{run.batch_size * run.seq_len:,}",
        "Learning rate": f"{run.learning_rate:.3g}" if run.learning_rate else "",
        METRIC_NAMES[metric]: "diverged" if measured.result.divergence else f"{getattr(measured.scores, metric):.4f}",
    }


def _score_row(measured: Measured, metric: str) -> Row:
    sources = {name: f"{getattr(score, metric):.4f}" for name, score in sorted(measured.scores.sources.items())}
    tasks = {f"{name} (accuracy)": f"{score.accuracy:.1%}" for name, score in sorted(measured.tasks.items())}
    return {"Run": measured.run.name, **sources, **tasks}


def _source_rows(ladder: VariantLadder) -> Iterator[Row]:
    longest = max(ladder.measured, key=lambda each: each.run.tokens, default=None)
    for use in longest.result.sources if longest else ():
        yield {
            "Source": use.source,
            "Share": f"{use.share:.1%}",
            "Tokens available": f"{use.available_tokens:,}",
            "Tokens read": f"{use.tokens:,}",
            "Epochs": f"{use.epochs:.2f}",
        }
