"""How every figure looks, and how it becomes SVG."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, Locator, NullLocator

from marin_scaling._text import printable

INK = "#1f2933"
MUTED = "#7b8794"
# Okabe and Ito's colours, which colour-blind readers can tell apart, and then three of Paul Tol's.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933", "#332288")
# In inches: a figure of this size is shown unscaled in an answer's card, or three to a row.
CARD = (4.2, 3.0)
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def new_axes(width: float = 5.2, height: float = 3.7) -> Axes:
    """Axes in the report's style, on a figure of that many inches that pyplot does not track."""
    figure = Figure(figsize=(width, height))
    # Fixed margins: a layout engine would draw the figure twice more. The left one fits a tick like 3×10¹¹.
    ax = figure.add_axes((0.84 / width, 0.52 / height, 1 - 1.02 / width, 1 - 0.64 / height))
    style(ax)
    return ax


def label_colour(index: int) -> str:
    """The colour of a label in every figure. Labels are counted from 0 as they first appear, the baseline first."""
    return COLOURS[index % len(COLOURS)]


def share_limits(axes: Sequence[Axes]) -> None:
    """Gives panels one range, so that they can be compared by eye."""
    for axis_name in ("x", "y") if len(axes) > 1 else ():
        ends = [end for ax in axes for end in getattr(ax, f"get_{axis_name}lim")()]
        for ax in axes:
            ax.set(**{f"{axis_name}lim": (min(ends), max(ends))})


def figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def style(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(MUTED)
    ax.tick_params(color=MUTED, labelcolor=INK, labelsize=9, length=3)
    ax.grid(color="#e9edf1", linewidth=0.7)
    ax.set_axisbelow(True)


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(printable(x), color=INK, fontsize=10, parse_math=False)
    ax.set_ylabel(printable(y), color=INK, fontsize=10, parse_math=False)


def legend(ax: Axes, entries: Sequence[tuple[Artist, str]], columns: int = 1, title: str | None = None) -> None:
    if not entries:
        return
    handles, labels = [handle for handle, _ in entries], [printable(label)[:48] for _, label in entries]
    spacing = {"labelspacing": 0.25, "handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1.0}
    with matplotlib.style.context({f"legend.{name}": value for name, value in spacing.items()}):
        box = ax.legend(handles, labels, ncols=columns, title=title, fontsize=8, title_fontsize=8)
    box.get_frame().set(linewidth=0, alpha=0.85)
    for text in box.get_texts():
        text.set(parse_math=False, color=INK)


class _RoundPowers(Locator):
    def __call__(self) -> Sequence[float]:
        assert self.axis is not None
        low, high = self.axis.get_view_interval()
        decades = math.log10(high / low)
        factors = (
            (1,) if decades > 2.2 else (1, 3) if decades > 1.4 else (1, 2, 5) if decades > 0.7 else (1, 2, 3, 5, 7)
        )
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1, math.ceil(decades / 7))
        return [factor * 10.0**power for power in powers for factor in factors]


def power_ticks(axis: Axis, plain: bool = False) -> None:
    """Round ticks for a logarithmic axis. They are plain text, since typesetting them would take most of the time."""
    axis.set_major_locator(_RoundPowers())
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}" if plain else power(value)))


def power(value: float) -> str:
    """1.8×10¹⁹."""
    mantissa, exponent = f"{value:.2e}".split("e")
    factor = "" if float(mantissa) == 1 else f"{float(mantissa):g}×"
    return f"{factor}10{str(int(exponent)).translate(_SUPERSCRIPTS)}"


def as_svg(figure: Figure, salt: str) -> str:
    """The same bytes on every run. `salt` keeps the ids of one page's figures apart."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": salt, "svg.fonttype": "none"}), warnings.catch_warnings():
        # Text stays text, so the reader's fonts draw it and not Matplotlib's.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :]
