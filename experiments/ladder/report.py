"""A ladder's report: marin-scaling's page on the law, with the runs, the mixtures and the fingerprints added.

Matplotlib is imported only where the report is drawn, so that a cached ladder does not wait for it.
"""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import fsspec
from marin_scaling import IsoFlopRecord

from experiments.ladder.analysis import Analysis, FinishedRun

if TYPE_CHECKING:
    from marin_scaling.report import Section
    from matplotlib.figure import Figure

REPORT_FILE = "report.html"
FIGURE_FILE = "figure.png"
_METRIC_NAMES = {"bits_per_byte": "Held-out bits per byte", "loss": "Held-out loss (nats)"}


@dataclass(frozen=True)
class ReportConfig:
    title: str
    metric: str
    analyses: dict[str, Analysis]
    sweeps: dict[str, tuple[FinishedRun, ...]]
    targets: dict[str, tuple[FinishedRun, ...]]
    artifacts: tuple[tuple[str, str, str], ...]
    """Each one's name, version and fingerprint."""
    folder: str


def write_ladder_report(config: ReportConfig) -> None:
    from marin_scaling.report import Section, write_report

    records = [record for analysis in config.analyses.values() for record in analysis.records]
    observed = [run.record(mixture, config.metric) for mixture, runs in config.targets.items() for run in runs]
    predict = sorted({p.forecast.flops for analysis in config.analyses.values() for p in analysis.predictions})
    metric_name = _METRIC_NAMES[config.metric]
    fingerprints = Section(
        "Artifacts",
        "A fingerprint is the SHA-256 of what was asked for. The store keeps each artifact at NAME/VERSION-, "
        "followed by its first 12 digits.",
        table=[("Name", "Version", "Fingerprint"), *config.artifacts],
    )
    sections = [*(section for mixture in config.analyses for section in _sections(config, mixture)), fingerprints]
    html = write_report(
        None, records, predict, observed, title=config.title, metric_name=metric_name, sections=sections
    )
    with fsspec.open(f"{config.folder}/{REPORT_FILE}", "wb") as file:
        file.write(html.encode())
    with fsspec.open(f"{config.folder}/{FIGURE_FILE}", "wb") as file:
        _main_figure(records, predict, observed, metric_name).savefig(file, format="png", dpi=150)


def _sections(config: ReportConfig, mixture: str) -> list["Section"]:
    from marin_scaling.report import Section

    sweep, targets = config.sweeps[mixture], config.targets[mixture]
    if not (runs := [*sorted(sweep, key=lambda run: (run.budget, run.result.candidate.params)), *targets]):
        return []
    suffix = f": {mixture}" if len(config.analyses) > 1 else ""
    longest = max(runs, key=lambda run: run.result.candidate.tokens)
    sources = [
        {
            "Source": source.name.removeprefix("tokens/"),
            "Share": f"{source.share:.1%}",
            "Tokens available": f"{source.available_tokens:,}",
            "Tokens drawn": f"{source.tokens:,}",
            "Epochs": f"{source.epochs:.2f}",
        }
        for source in longest.result.sources
    ]
    divergences = [f"{run.name}: {run.result.divergence}" for run in runs if run.result.divergence]
    caption = "Training loss, averaged over short windows. The rate decays at the end of each run, hence the last drop."
    return [
        Section(
            f"Runs{suffix}",
            "\n\n".join([caption, *divergences]),
            figures=[_loss_curves(sweep, targets)],
            table=[_run_row(run, config.metric) for run in runs],
        ),
        Section(f"Mixture{suffix}", f"What the longest run, {longest.name}, read of each source.", table=sources),
    ]


def _run_row(run: FinishedRun, metric: str) -> dict[str, object]:
    candidate = run.result.candidate
    return {
        "Run": run.name.removeprefix("runs/"),
        "Width": candidate.model_config.hidden_dim,
        "Layers": candidate.model_config.num_layers,
        "Parameters": f"{candidate.params:,}",
        "Tokens": f"{candidate.tokens:,}",
        "Batch": candidate.batch_size,
        "Learning rate": f"{candidate.optimizer_config.learning_rate:.4f}",
        _METRIC_NAMES[metric]: "diverged" if run.result.divergence else f"{run.result.scores[metric]:.4f}",
    }


def _loss_curves(sweep: tuple[FinishedRun, ...], targets: tuple[FinishedRun, ...]) -> "Figure":
    from marin_scaling.report import new_axes
    from matplotlib import colormaps

    axes = new_axes(8.0, 3.7)
    runs = [run for run in sorted((*sweep, *targets), key=lambda run: run.budget) if run.result.curve]
    budgets = sorted({run.budget for run in sweep})
    for (budget, is_target), group in itertools.groupby(runs, key=lambda run: (run.budget, run in targets)):
        # The same colours as the IsoFLOP curves.
        colour = (
            "#d55e00" if is_target else colormaps["viridis"](0.85 - 0.8 * budgets.index(budget) / (len(budgets) - 1))
        )
        for index, run in enumerate(group):
            label = "_" if index else f"{budget:.3g}" + " (target)" * is_target
            axes.plot(
                *zip(*run.result.curve, strict=True), color=colour, linewidth=1.5 if is_target else 0.8, label=label
            )
    axes.set(xscale="log", xlabel="Training tokens", ylabel="Training loss (nats)")
    axes.legend(title="FLOPs", fontsize=8, title_fontsize=8, frameon=False)
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure


def _main_figure(
    records: list[IsoFlopRecord], predict: list[float], observed: list[IsoFlopRecord], metric_name: str
) -> "Figure":
    """The first mixture's IsoFLOP curves beside every mixture's law."""
    from marin_scaling.report import isoflop_figure, law_figure
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.7), layout="constrained")
    first = [record for record in records if record.label == records[0].label]
    isoflop_figure(first, metric_name=metric_name, ax=figure.add_subplot(1, 2, 1))
    law_figure(records, predict, observed, metric_name=metric_name, ax=figure.add_subplot(1, 2, 2))
    return figure
