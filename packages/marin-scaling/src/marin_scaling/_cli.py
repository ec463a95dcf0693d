"""The marin-scaling command."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from marin_scaling._display import tables
from marin_scaling._display.analysis import Analysis, analyse, comparisons
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.compare import Comparison
from marin_scaling._table.reader import read_runs_and_notes
from marin_scaling._text import printable

_OPTIMUM_FIELDS = ("optimal_tokens", "optimal_params", "optimal_loss")
_BUDGET_FIELDS = ("flops", "bracketed", *_OPTIMUM_FIELDS, "reason", "extend", "next_params", "next_tokens")


class _Fit(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Lets `--predict 1e21 1e22` stand for `--predict 1e21 --predict 1e22`, which is all that click knows."""
        expanded: list[str] = []
        for arg in args:
            if expanded[-2:-1] == ["--predict"] and _is_number(arg):
                expanded.append("--predict")
            expanded += arg.split("=", 1) if arg.startswith("--predict=") else [arg]
        return super().parse_args(ctx, expanded)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _pairs(_: click.Context, parameter: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"{value!r} is not of the form {parameter.metavar}.")
    return dict(value.split("=", 1) for value in values)


def _budgets(_: click.Context, __: click.Parameter, values: Sequence[float]) -> Sequence[float]:
    if not all(0 < value < math.inf for value in values):
        raise click.BadParameter("A budget is a number of FLOPs above zero, such as 1e21.")
    return values


@click.group()
def main() -> None:
    """Scaling laws and loss forecasts from a table of runs."""


@main.command(cls=_Fit)
@click.argument("runs", type=click.Path(path_type=Path))
@click.option("--metric", metavar="COLUMN", help="The loss column, if it is not called loss.")
@click.option(
    "--predict", metavar="FLOPS ...", type=float, multiple=True, callback=_budgets, help="Budgets to forecast."
)
@click.option("--column", metavar="FIELD=COLUMN", multiple=True, callback=_pairs, help="Such as params=N. Repeatable.")
@click.option("--where", metavar="COLUMN=TEXT", multiple=True, callback=_pairs, help="Keep only such rows. Repeatable.")
@click.option("--report", metavar="FILE.html", type=click.Path(dir_okay=False, path_type=Path), help="Write a report.")
@click.option(
    "--figures", metavar="FOLDER", type=click.Path(file_okay=False, path_type=Path), help="Write SVG figures."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, keyed by label.")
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
    try:
        if report and report.exists() and runs.exists() and report.samefile(runs):
            raise ScalingError(f"The report would overwrite the runs in {runs}. Give it another name.")
        records, notes = read_runs_and_notes(runs, metric, column, where)
        analyses = analyse(records, predict)
        compared = comparisons(analyses, predict)
        if report or figures:
            _draw(analyses, compared, notes, metric or "Loss", f"Scaling laws of {runs.name}", report, figures)
    except (ScalingError, ModuleNotFoundError, OSError) as error:
        raise click.ClickException(printable(str(error))) from None
    if as_json:
        click.echo(json.dumps({a.label: _as_json(a, compared, notes) for a in analyses}, indent=2, allow_nan=False))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        click.echo(_as_text(analyses, compared, notes).encode(encoding, "backslashreplace").decode(encoding))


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


def _as_text(analyses: list[Analysis], compared: list[Comparison], notes: list[str]) -> str:
    blocks = [_warnings(notes)]
    for analysis in analyses:
        blocks.append(f"{click.style(printable(analysis.label), bold=True)}\n{tables.summary(analysis)}")
        for rows in (tables.budget_rows, tables.method_rows, tables.forecast_rows):
            blocks.append(_aligned(rows(analysis)))
        blocks += [tables.advice(analysis), _warnings(analysis.warnings)]
    blocks.append(_aligned(tables.comparison_rows(compared)))
    return "\n\n".join(filter(None, blocks))


def _warnings(notes: Sequence[str]) -> str:
    texts = (f"Warning: {printable(note)}" for note in notes)
    return "\n".join(click.wrap_text(text, 100, subsequent_indent="  ") for text in texts)


def _aligned(rows: tables.Rows) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
