"""marin-scaling fit: laws and forecasts."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click

from marin_scaling._cli import options, output
from marin_scaling._display import tables
from marin_scaling._display.analysis import Analysis, Question, analyse, comparisons
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.compare import Comparison
from marin_scaling._table.reader import read_run_table

_OPTIMUM_FIELDS = ("optimal_tokens", "optimal_params", "optimal_loss")
_BUDGET_FIELDS = ("flops", "bracketed", *_OPTIMUM_FIELDS, "reason", "extend", "next_params", "next_tokens")


def _shares(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> dict[str, float]:
    shares = {name: options.share(text) for name, text in options.pairs(context, parameter, values).items()}
    if not all(0 <= share <= 1 for share in shares.values()):
        raise click.BadParameter("A chance is a share from 0 to 1, such as acc_mmlu=0.25.")
    return shares


@click.command(cls=options.TakesBudgets)
@options.runs
@options.metric
@options.predict
@click.option(
    "--model",
    metavar="PARAMS:TOKENS[:UNIQUE_TOKENS]",
    multiple=True,
    callback=options.sizes,
    help="A model to forecast, such as 7B:2T. Repeatable.",
)
@click.option(
    "--unique-tokens", metavar="TOKENS", callback=options.count, help="The corpus's size, so that repeats are counted."
)
@click.option("--accuracy", metavar="COLUMNS", multiple=True, help="Tasks to forecast, such as 'acc_*'. Repeatable.")
@click.option("--chance", metavar="COLUMN=SHARE", multiple=True, callback=_shares, help="A task's score by guessing.")
@click.option("--smaller", is_flag=True, help="Show what smaller models need to reach the optimal one's loss.")
@click.option(
    "--serve-tokens",
    metavar="TOKENS",
    callback=options.count,
    help="The tokens that the model will serve. Show the model that is cheapest to train and serve.",
)
@options.column
@options.where
@click.option("--report", metavar="FILE.html", type=click.Path(dir_okay=False, path_type=Path), help="Write a report.")
@click.option(
    "--figures", metavar="FOLDER", type=click.Path(file_okay=False, path_type=Path), help="Write SVG figures."
)
@options.as_json
def fit(
    runs: Path,
    metric: str | None,
    predict: Sequence[float],
    model: list[tuple[float, ...]],
    unique_tokens: float | None,
    accuracy: Sequence[str],
    chance: dict[str, float],
    smaller: bool,
    serve_tokens: float | None,
    column: dict[str, str],
    where: dict[str, str],
    report: Path | None,
    figures: Path | None,
    as_json: bool,
) -> None:
    """Fit a law to each label of RUNS, a CSV, TSV, JSON or JSONL file."""
    for flag, given in (("--accuracy", accuracy), ("--smaller", smaller), ("--unique-tokens", unique_tokens)):
        if given and not (predict or model):
            raise click.UsageError(f"{flag} needs something to forecast. Add --predict or --model.")
    if serve_tokens and not predict:
        raise click.UsageError("--serve-tokens needs a budget whose loss to reach. Add --predict.")
    if chance and not accuracy:
        raise click.UsageError("--chance is for the tasks that --accuracy names.")
    # A model's own corpus comes first.
    models = [(*each, unique_tokens)[:3] if unique_tokens else each for each in model]
    with output.one_message():
        if report and report.exists() and runs.exists() and report.samefile(runs):
            raise ScalingError(f"The report would overwrite the runs in {runs}. Give it another name.")
        table = read_run_table(runs, metric, column, where, accuracy)
        records, notes = table.runs, table.notes
        question = Question(predict, models, unique_tokens, chance, smaller or bool(report), serve_tokens=serve_tokens)
        analyses = analyse(records, question)
        compared = comparisons(analyses, predict) if as_json else []
        if report or figures:
            _draw(analyses, notes, metric or "Loss", f"Scaling laws of {runs.name}", report, figures)
    if as_json:
        output.echo_json({a.label: _as_json(a, compared, notes) for a in analyses})
    else:
        output.echo_text(_blocks(analyses, notes))


def _draw(
    analyses: list[Analysis],
    notes: list[str],
    metric_name: str,
    title: str,
    report: Path | None,
    figures: Path | None,
) -> None:
    # Matplotlib is optional, and slow to import.
    from marin_scaling.report import Section, _laws, _page

    if report:
        sections = [Section("Warnings about the table", "\n\n".join(notes), is_warning=True)] if notes else []
        _page.save(report, _page.render_page(title, sections + _laws.report_sections(analyses, metric_name)).html)
        click.echo(f"Wrote {report}", err=True)
    if figures:
        _laws.save_figures(figures, analyses, metric_name)
        click.echo(f"Wrote figures to {figures}", err=True)


def _as_json(analysis: Analysis, compared: list[Comparison], notes: list[str]) -> dict[str, object]:
    def finite(fields: dict[str, object]) -> dict[str, object]:
        return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}

    forecasts = [{k: v for k, v in asdict(each).items() if k != "warnings"} for each in analysis.every_forecast]
    for fields, accuracy in zip(forecasts, map(asdict, analysis.accuracies), strict=False):
        fields |= {"accuracy": accuracy["tasks"], "mean_accuracy": accuracy["mean"]}
    if analysis.question.serve_tokens:
        for index, fields in enumerate(forecasts[: len(analysis.forecasts)]):
            fields["serving"] = asdict(analysis.serving[index]) if analysis.serving else None
    forecaster = analysis.forecaster
    methods = {}
    if forecaster:
        methods["trend" if forecaster.trend else "coupled"] = {
            "weight": 1.0,
            "backtest_error": forecaster.backtest_error(),
        }
    return {
        "alpha": analysis.law.alpha if analysis.law else None,
        "A": analysis.law.A if analysis.law else None,
        "warnings": [*notes, *analysis.warnings],
        "design": analysis.sweep.design,
        "predictions": forecasts[: len(analysis.forecasts)],
        "models": forecasts[len(analysis.forecasts) :],
        "smaller_models": [asdict(model) for model in analysis.smaller],
        "surface_law": forecaster.surface_law._asdict() if forecaster and forecaster.surface_law else None,
        "methods": methods,
        "budgets": [{field: getattr(budget, field) for field in _BUDGET_FIELDS} for budget in analysis.sweep.budgets],
        "next_run": run._asdict() if (run := analysis.next_run()) else None,
        "left_out": [
            {**finite(asdict(replace(left.record, tasks=()))), "reason": left.reason}
            for left in analysis.sweep.left_out
        ],
        "comparisons": [asdict(row) for row in compared if row.worse == analysis.label],
    }


def _blocks(analyses: list[Analysis], notes: list[str]) -> list[str]:
    blocks = [output.warnings(notes)]
    for analysis in analyses:
        blocks.append(f"{output.heading(analysis.label)}\n{output.paragraph(tables.summary(analysis))}")
        if analysis.sweep.budgets:
            blocks += [output.aligned(tables.budget_rows(analysis)), tables.BRACKETED]
        for rows in (tables.forecast_rows, tables.model_rows, tables.accuracy_rows):
            blocks.append(output.aligned(rows(analysis)))
        if analysis.smaller:
            blocks.append(f"{tables.TRADE}:\n{output.aligned(tables.trade_rows(analysis))}")
        if analysis.serving:
            blocks.append(f"{tables.SERVING}:\n{output.aligned(tables.serving_rows(analysis))}")
        blocks += [tables.advice(analysis), output.warnings(analysis.warnings)]
    if len(analyses) > 1:
        blocks.append("To learn which label is better, use `marin-scaling compare`.")
    return blocks
