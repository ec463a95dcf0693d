"""The parts of a report, as plain values. The terminal and the HTML page render the same list of them.

They are the config of the report's step, so the page is drawn again only when one changes. Matplotlib is imported
only in `draw`, so that a finished ladder does not wait for it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from experiments.runs import Run

if TYPE_CHECKING:
    from marin_scaling import report
    from matplotlib.figure import Figure

Row: TypeAlias = Mapping[str, object]
Table: TypeAlias = tuple[tuple[str, ...], ...]
"""The headings, and then the rows."""

CARD_INCHES = 4.2, 3.0
METRIC_NAMES = {"bits_per_byte": "Held-out bits per byte", "loss": "Held-out loss (nats)"}
UNITS = {"bits_per_byte": "bits per byte", "loss": "nats per token"}


class Plot(Protocol):
    """A frozen dataclass of what a figure shows."""

    @property
    def caption(self) -> str: ...

    def draw(self) -> "Figure": ...


@dataclass(frozen=True)
class Section:
    """An "answer" has a question for its title, one sentence, a `number` with its interval, and one plot.

    A "result" is printed on the terminal and folded on the page. A "detail" is only on the page, folded.
    """

    kind: Literal["answer", "warning", "result", "detail"]
    title: str
    text: str = ""
    _: KW_ONLY
    number: str = ""
    table: Table = ()
    plots: tuple[Plot, ...] = ()

    def draw(self) -> "list[report.Section]":
        from marin_scaling import report

        figures, captions = [plot.draw() for plot in self.plots], [plot.caption for plot in self.plots]
        return [
            report.Section(self.title, self.text, figures, self.table, self.number, captions, self.kind == "warning")
        ]


class Diagnostics(Protocol):
    """A frozen dataclass from which marin-scaling draws sections of its own. They are only on the page."""

    def draw(self) -> "list[report.Section]": ...


AnySection: TypeAlias = Section | Diagnostics


def table(rows: Iterable[Row]) -> Table:
    """From rows that map headings to cells. A column that is empty throughout is left out."""
    rows = list(rows)
    headings = [name for name in dict.fromkeys(name for row in rows for name in row) if any(r.get(name) for r in rows)]
    cells = [tuple(str(row.get(name, "")) for name in headings) for row in rows]
    return (tuple(headings), *cells) if rows else ()


def warnings_section(warnings: Iterable[str]) -> list[Section]:
    """Empty if there are none."""
    text = "\n\n".join(dict.fromkeys(warnings))
    return [Section("warning", "Warnings", text)] if text else []


def parameters(run: Run) -> str:
    """For a mixture of experts, the active ones of all."""
    return f"{run.params:,}" if run.params == run.total_params else f"{run.params:,} of {run.total_params:,}"
