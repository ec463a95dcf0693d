"""The HTML report."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from marin_scaling._display import tables
from marin_scaling._display.analysis import Analysis, Question, analyse, comparisons
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.compare import Comparison
from marin_scaling._forecast.models import AnyModel
from marin_scaling._records import IsoFlopRecord
from marin_scaling._text import printable
from marin_scaling.report._figures import draw_isoflop, draw_law, draw_residuals, draw_tokens
from marin_scaling.report._style import as_svg, new_axes

_CAPTIONS = {
    "isoflop": "Runs of equal compute, each budget's parabola, and its minimum (◇). A dotted budget has none.",
    "law": "The lowest loss at each level of compute, and the 95% interval for one optimal run.",
    "tokens": "How the optimal number of tokens grows with compute.",
    "residuals": "Each run against the fit. A pattern, rather than scatter, is a fault of the fitted form.",
}


@dataclass(frozen=True)
class Section:
    """A part of the report that the caller supplies. All text is escaped; a blank line in `text` starts a paragraph.

    `table` is rows as mappings from heading to cell, or as sequences of which the first holds the headings.
    """

    title: str
    text: str = ""
    figures: Sequence[Figure] = ()
    table: Sequence[Mapping[str, object]] | Sequence[Sequence[object]] = ()


def write_report(
    path: str | os.PathLike[str] | None,
    records: Iterable[IsoFlopRecord],
    predict: Sequence[float] = (),
    observed: Iterable[IsoFlopRecord] = (),
    *,
    title: str = "Scaling laws",
    metric_name: str = "Loss",
    sections: Iterable[Section] = (),
    models: Sequence[AnyModel] | Mapping[str, Sequence[AnyModel]] = (),
    unique_tokens: float | None = None,
    chance: Mapping[str, float] | None = None,
) -> str:
    """One page that loads nothing else, returned and, given a `path`, written. The same input gives the same bytes.

    `observed` runs are set against the forecasts of their labels, and never fitted. `models` are forecast for every
    label, or by label. `unique_tokens` limits the corpus of the runs in `predict`. With no `records`, the page has only
    the observed runs and the `sections`.
    """
    question = Question(predict, models, unique_tokens, chance or {}, wants_trade=True)
    analyses, observed = analyse(records, question), list(observed)
    named = {*(run.label for run in observed), *(models if isinstance(models, Mapping) else ())}
    if analyses and (strays := named - {analysis.label for analysis in analyses}):
        raise ScalingError(
            f"An observed run or a model has the label {min(strays)!r}, which none of the fitted runs has."
        )
    html = render(analyses, comparisons(analyses, predict), title, metric_name, observed=observed, sections=sections)
    if path is not None:
        save(Path(path), html)
    return html


@matplotlib.style.context("default")
def render(
    analyses: Sequence[Analysis],
    compared: Sequence[Comparison],
    title: str,
    metric_name: str,
    notes: Sequence[str] = (),
    observed: Sequence[IsoFlopRecord] = (),
    sections: Iterable[Section] = (),
) -> str:
    salts = map(str, itertools.count())
    labels = []
    for analysis in analyses:
        own = [run for run in observed if run.label == analysis.label]
        rows_by_title = {
            "Forecasts": tables.forecast_rows(analysis),
            "Chosen models": tables.model_rows(analysis),
            "Runs that were forecast": tables.observed_rows(analysis, own),
            "Accuracy, with its 95% interval": tables.accuracy_rows(analysis),
            tables.TRADE: tables.trade_rows(analysis),
            "Budgets": tables.budget_rows(analysis),
            "Forecasting methods": tables.method_rows(analysis),
        }
        figures = _figures(analysis, own, metric_name)
        captions = _CAPTIONS | ({} if analysis.sweep.is_isoflop else {"isoflop": "The runs."})
        labels.append(
            {
                "name": printable(analysis.label) if len(analyses) > 1 else "Scaling law",
                "summary": re.sub(r"\^(-?\d+\.\d+)", r"<sup>\1</sup>", escape(tables.summary(analysis))),
                "advice": tables.advice(analysis, own),
                "figures": [(as_svg(figure, next(salts)), captions[name]) for name, figure in figures.items()],
                "tables": [(caption, _grid(rows)) for caption, rows in rows_by_title.items()],
                "warnings": [printable(note) for note in analysis.warnings],
            }
        )
    overview = draw_law(new_axes(7.0, 4.0), analyses, observed, metric_name) if compared else None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("marin_scaling.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("page.html").render(
        title=title,
        notes=notes,
        labels=labels,
        bracketed=tables.BRACKETED,
        runs=[] if analyses else _grid(tables.run_rows(observed)),
        overview=overview and as_svg(overview, next(salts)),
        comparison=_grid(tables.comparison_rows(compared)),
        sections=[
            {
                "title": section.title,
                "paragraphs": [paragraph for paragraph in section.text.split("\n\n") if paragraph.strip()],
                "figures": [(as_svg(figure, next(salts)), "") for figure in section.figures],
                "table": _grid(section.table),
            }
            for section in sections
        ],
    )


@matplotlib.style.context("default")
def save_figures(folder: Path, analyses: Sequence[Analysis], metric_name: str) -> None:
    """The files are numbered, since two labels may differ only in what a file name cannot hold."""
    for number, analysis in enumerate(analyses, 1):
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", analysis.label).strip("-")[:60]
        for name, figure in _figures(analysis, (), metric_name).items():
            save(folder / f"{number}-{stem}-{name}.svg", as_svg(figure, name))


def save(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode("utf-8", "backslashreplace"))


def _figures(analysis: Analysis, observed: Sequence[IsoFlopRecord], metric_name: str) -> dict[str, Figure]:
    figures = {"isoflop": draw_isoflop(new_axes(), analysis.sweep, metric_name)} if analysis.sweep.usable else {}
    if analysis.forecaster:
        figures["law"] = draw_law(new_axes(), [analysis], observed, metric_name)
        figures["tokens"] = draw_tokens(new_axes(), analysis)
        if analysis.sweep.law or analysis.forecaster.surface_law:
            figures["residuals"] = draw_residuals(new_axes(), analysis)
    return figures


def _grid(rows: Sequence[Mapping[str, object]] | Sequence[Sequence[object]]) -> list[list[object]]:
    """The headings, then the cells."""
    headings = list(dict.fromkeys(heading for row in rows if isinstance(row, Mapping) for heading in row))
    cells = [[row.get(name, "") for name in headings] if isinstance(row, Mapping) else list(row) for row in rows]
    return [list[object](headings), *cells] if headings else cells
