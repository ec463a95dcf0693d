"""A ladder's report: marin-scaling's page on the laws, with the targets, the studies and the runs added.

Matplotlib is imported only where the report is drawn, so that a cached ladder does not wait for it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin_scaling import ChosenModel, IsoFlopRecord

from experiments.files import open_file
from experiments.runs.results import SourceUse
from experiments.workflow.display import phrases
from experiments.workflow.outcome import Findings, TargetOutcome
from experiments.workflow.report import figures
from experiments.workflow.report.run_table import Row, write_run_table

if TYPE_CHECKING:
    from marin_scaling.report import Section

REPORT_FILE, FIGURE_FILE, RUNS_FILE = "report.html", "figure.png", "runs.csv"
_METRIC_NAMES = {"bits_per_byte": "Held-out bits per byte", "loss": "Held-out loss (nats)"}
# A model this near to the law's optimum needs no explanation.
_NEAR = 0.02


@dataclass(frozen=True)
class ArmPage:
    name: str
    recipe: str
    notes: tuple[str, ...]
    """Beside those that marin-scaling gives of its law."""
    records: tuple[IsoFlopRecord, ...]
    """Those that its forecasts rest on. Empty where it has no law."""
    budgets: tuple[float, ...]
    """Of the targets that the law of optimal runs covers. The others are `models`."""
    models: tuple[ChosenModel, ...]
    observed: tuple[IsoFlopRecord, ...]
    curves: tuple[figures.Curve, ...]
    longest_run: str
    sources: tuple[SourceUse, ...]


@dataclass(frozen=True)
class ReportConfig:
    title: str
    findings: Findings
    arms: tuple[ArmPage, ...]
    runs: tuple[tuple[tuple[str, Any], ...], ...]
    """Each row of runs.csv as pairs, since a mapping's order is in no fingerprint."""
    stale: tuple[str, ...]
    chance: dict[str, float]
    artifacts: tuple[tuple[str, str, str], ...]
    """Each one's name, version and fingerprint."""
    folder: str


def write_ladder_report(config: ReportConfig) -> None:
    from marin_scaling.report import write_report

    rows, unit = [dict(row) for row in config.runs], _METRIC_NAMES[config.findings.metric]
    write_run_table(rows, f"{config.folder}/{RUNS_FILE}")
    records = [record for arm in config.arms for record in arm.records]
    observed = [record for arm in config.arms for record in arm.observed]
    predict = sorted({flops for arm in config.arms for flops in arm.budgets})
    models = {arm.name: arm.models for arm in config.arms if arm.records}
    html = write_report(
        None,
        records,
        predict,
        observed,
        title=config.title,
        metric_name=unit,
        sections=_sections(config, rows),
        models=models,
        chance=config.chance,
    )
    with open_file(f"{config.folder}/{REPORT_FILE}", "wb") as file:
        file.write(html.encode())
    if records:
        optimal = [record for record in observed if record.budget in predict]
        with open_file(f"{config.folder}/{FIGURE_FILE}", "wb") as file:
            figures.laws(records, predict, optimal, unit).savefig(file, format="png", dpi=150)


def _sections(config: ReportConfig, rows: Sequence[Row]) -> Iterator["Section"]:
    from marin_scaling.report import Section, mixture_section, variants_section

    findings = config.findings
    if warnings := [*config.stale, *findings.warnings]:
        yield Section("Warnings", "\n\n".join(warnings))
    if findings.variants:
        yield variants_section(findings.variants[arm.name] for arm in config.arms[1:])
    if searched := findings.search:
        yield mixture_section(searched.found, searched.remarks)
    if findings.tuning:
        text = "The best rates and batch, as multiples of the recipe's, with 95% intervals. runs.csv has the runs."
        yield Section("Tuning", text, table=phrases.tuning_rows(findings.tuning))
    if findings.bytes_per_token:
        yield Section("Learnt tokenizers", table=phrases.tokenizer_rows(findings.bytes_per_token))
    for arm in config.arms:
        yield from _arm_sections(config, arm, [row for row in rows if row["label"] == arm.name])
    yield Section(
        "Artifacts",
        "A fingerprint is the SHA-256 of what was asked for. The store keeps each artifact at NAME/VERSION-, "
        "followed by its first 12 digits.",
        table=[("Name", "Version", "Fingerprint"), *config.artifacts],
    )


def _arm_sections(config: ReportConfig, arm: ArmPage, rows: Sequence[Row]) -> Iterator["Section"]:
    from marin_scaling.report import Section

    metric, outcome = config.findings.metric, config.findings.mixtures[arm.name]
    suffix = f": {arm.name}" if len(config.arms) > 1 else ""
    for target in outcome.targets:
        text = "\n\n".join(_target_text(target, metric.replace("_", " ")))
        yield Section(f"Target of {target.flops:.3g} FLOPs{suffix}", text, table=phrases.task_rows(target))
    if arm.notes:
        yield Section(f"Notes{suffix}", "\n\n".join(arm.notes))
    yield Section(f"Recipe{suffix}", arm.recipe)
    if not rows:
        return
    caption = "Training loss, averaged over short windows. The rate decays at the end of each run, hence the last drop."
    rows = sorted(rows, key=lambda row: (row["budget"] or row["flops"], row["params"]))
    yield Section(f"Runs{suffix}", caption, [figures.loss_curves(arm.curves)], [_run_row(row, metric) for row in rows])
    scores = [_score_row(row, metric) for row in rows]
    yield Section(
        f"Each source's score{suffix}", f"{_METRIC_NAMES[metric]}. A run's score is their mean.", table=scores
    )
    drawn = [_source_row(use) for use in arm.sources]
    yield Section(f"Mixture{suffix}", f"What the longest run, {arm.longest_run}, read of each source.", table=drawn)


def _target_text(target: TargetOutcome, unit: str) -> Iterator[str]:
    yield phrases.model_of(target)
    if target.optimal_params and abs(target.params / target.optimal_params - 1) > _NEAR:
        yield (
            f"The law's optimum has {target.optimal_params:,.0f} parameters. The recipe has only certain widths, and "
            "this is the one whose tokens come nearest to the law's. Loss changes little with size near an optimum."
        )
    if target.forecast is not None:
        yield f"Forecast: {phrases.forecast_of(target, unit)}."
    if target.runs:
        yield f"Observed: {phrases.observation_of(target, unit)}."
    if target.against_baseline:
        yield f"Against the baseline: {phrases.difference_of(target.against_baseline)}."


def _run_row(row: Row, metric: str) -> phrases.Row:
    return {
        "Run": row["name"],
        "Role": row["role"],
        "Width": row["width"],
        "Layers": row["layers"],
        "Parameters": f"{row['params']:,}" + f" of {row['total_params']:,}" * (row["total_params"] != row["params"]),
        "Tokens": f"{row['tokens']:,}",
        "Tokens in a batch": f"{row['batch_tokens']:,}",
        "Learning rate": f"{row['lr']:.3g}" if row["lr"] else "",
        _METRIC_NAMES[metric]: "diverged" if row[metric] is None else f"{row[metric]:.4f}",
    }


def _score_row(row: Row, metric: str) -> phrases.Row:
    sources = {key.rpartition("/")[0]: f"{row[key]:.4f}" for key in row if key.endswith(f"/{metric}") and row[key]}
    tasks = {f"{key.removeprefix('acc_')} (accuracy)": f"{row[key]:.1%}" for key in row if key.startswith("acc_")}
    return {"Run": row["name"], **sources, **tasks}


def _source_row(use: SourceUse) -> phrases.Row:
    return {
        "Source": use.source,
        "Share": f"{use.share:.1%}",
        "Tokens available": f"{use.available_tokens:,}",
        "Tokens drawn": f"{use.tokens:,}",
        "Epochs": f"{use.epochs:.2f}",
    }
