"""Figures, and a self-contained HTML report. This needs the plots extra."""

try:
    import jinja2  # noqa: F401
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'Figures and reports need the plots extra. In a clone: pip install "./packages/marin-scaling[plots]"'
    ) from error

from marin_scaling.report._figures import isoflop_figure, law_figure, residual_figure, tokens_figure
from marin_scaling.report._laws import law_sections, write_report
from marin_scaling.report._mixture import effects_figure, mixture_section
from marin_scaling.report._page import Page, Section, render_page
from marin_scaling.report._style import figure_of, label_colour, new_axes
from marin_scaling.report._tuning import tuning_figure, tuning_section
from marin_scaling.report._variants import variants_figure, variants_section

__all__ = [
    "Page",
    "Section",
    "effects_figure",
    "figure_of",
    "isoflop_figure",
    "label_colour",
    "law_figure",
    "law_sections",
    "mixture_section",
    "new_axes",
    "render_page",
    "residual_figure",
    "tokens_figure",
    "tuning_figure",
    "tuning_section",
    "variants_figure",
    "variants_section",
    "write_report",
]
