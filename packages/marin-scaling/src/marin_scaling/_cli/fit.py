"""marin-scaling fit: laws and forecasts."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from marin_scaling._cli import options, output
from marin_scaling._display import tables
from marin_scaling._display.analysis import Analysis, Question, analyse, comparisons
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.compare import Comparison
from marin_scaling._table.reader import read_run_table
from marin_scaling._text import printable

_OPTIMUM_FIELDS = ("optimal_tokens", "optimal_params", "optimal_loss")
_BUDGET_FIELDS = ("flops", "bracketed", *_OPTIMUM_FIELDS, "reason", "extend", "next_params", "next_tokens")


@click.command(cls=options.TakesBudgets)
@options.runs
@options.metric
@options.predict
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
    column: dict[str, str],
    where: dict[str, str],
    report: Path | None,
    figures: Path | None,
    as_json: bool,
) -> None:
    """Fit a law to each label of RUNS, a CSV, TSV, JSON or JSONL file."""
    with output.one_message():
        if report and report.exists() and runs.exists() and report.samefile(runs):
            raise ScalingError(f"The report would overwrite the runs in {runs}. Give it another name.")
        table = read_run_table(runs, metric, column, where)
        records, notes = table.runs, table.notes
        analyses = analyse(records, Question(predict))
        compared = comparisons(analyses, predict)
        if report or figures:
            _draw(analyses, compared, notes, metric or "Loss", f"Scaling laws of {runs.name}", report, figures)
    if as_json:
        output.echo_json({a.label: _as_json(a, compared, notes) for a in analyses})
    else:
        output.echo_text(_blocks(analyses, compared, notes))


def _draw(
    analyses: list[Analysis],
    compared: list[Comparison],
    notes: list[str],
    metric_name: str,
    title: str,
    report: Path | None,
    figures: Path | None,
) -> None:
    # Matplotlib is optional, and slow to import.
    from marin_scaling.report import _page

    if report:
        _page.save(report, _page.render(analyses, compared, title=title, metric_name=metric_name, notes=notes))
        click.echo(f"Wrote {report}", err=True)
    if figures:
        _page.save_figures(figures, analyses, metric_name)
        click.echo(f"Wrote figures to {figures}", err=True)


def _as_json(analysis: Analysis, compared: list[Comparison], notes: list[str]) -> dict[str, object]:
    def finite(fields: dict[str, object]) -> dict[str, object]:
        return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}

    forecaster = analysis.forecaster
    errors = forecaster.ensemble.backtest_errors() if forecaster else {}
    weights = forecaster.ensemble.weights if forecaster else {}
    return {
        "alpha": analysis.law.alpha if analysis.law else None,
        "A": analysis.law.A if analysis.law else None,
        "warnings": [*notes, *analysis.warnings],
        "predictions": [{k: v for k, v in asdict(f).items() if k != "warnings"} for f in analysis.forecasts],
        "surface_law": forecaster.surface_law._asdict() if forecaster and forecaster.surface_law else None,
        "methods": {name: {"weight": weights[name], "backtest_error": errors[name]} for name in weights},
        "budgets": [{field: getattr(budget, field) for field in _BUDGET_FIELDS} for budget in analysis.sweep.budgets],
        "next_run": run._asdict() if (run := analysis.next_run) else None,
        "left_out": [{**finite(asdict(left.record)), "reason": left.reason} for left in analysis.sweep.left_out],
        "comparisons": [asdict(row) for row in compared if row.worse == analysis.label],
    }


def _blocks(analyses: list[Analysis], compared: list[Comparison], notes: list[str]) -> list[str]:
    blocks = [output.warnings(notes)]
    for analysis in analyses:
        blocks.append(f"{click.style(printable(analysis.label), bold=True)}\n{tables.summary(analysis)}")
        for rows in (tables.budget_rows, tables.method_rows, tables.forecast_rows):
            blocks.append(output.aligned(rows(analysis)))
        blocks += [tables.advice(analysis), output.warnings(analysis.warnings)]
    blocks.append(output.aligned(tables.comparison_rows(compared)))
    return blocks
