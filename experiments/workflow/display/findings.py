"""What a ladder found, as text."""

from collections.abc import Iterator

from marin_scaling import Comparison

from experiments.workflow.display import phrases
from experiments.workflow.display.columns import table_of
from experiments.workflow.outcome import ArmOutcome, Findings, TargetOutcome


def findings_text(findings: Findings) -> Iterator[str]:
    yield from table_of(phrases.tokenizer_rows(findings.bytes_per_token))
    if searched := findings.search:
        yield from table_of(searched.found.source_rows)
        yield from (searched.found.summary, searched.remarks)
        yield from (*(f"  Note: {warning}" for warning in searched.found.warnings), "")
    yield from table_of(phrases.tuning_rows(findings.tuning))
    for name, arm in findings.mixtures.items():
        if len(findings.mixtures) > 1:
            yield f"{name}:"
        yield from _arm_text(arm, findings.metric.replace("_", " "))
    yield from table_of([_comparison_row(each) for each in findings.comparisons])
    yield from table_of([row for variant in findings.variants.values() for row in variant.rows])
    yield from (variant.summary for variant in findings.variants.values())
    doubts = dict.fromkeys(note for variant in findings.variants.values() for note in variant.warnings)
    yield from (f"Note: {note}" for note in (*doubts, *findings.warnings))


def _arm_text(arm: ArmOutcome, unit: str) -> Iterator[str]:
    if arm.alpha is not None:
        bracketed = sum(budget.bracketed for budget in arm.budgets)
        yield (
            f"Optimal tokens = {arm.A:.3g} x FLOPs^{arm.alpha:.3f}. In {bracketed} of {len(arm.budgets)} budgets, the "
            "best size is bracketed by worse ones on both sides."
        )
    yield from (f"  Note: {warning}" for warning in arm.warnings)
    for target in arm.targets:
        yield from _target_text(target, unit)
    yield ""


def _target_text(target: TargetOutcome, unit: str) -> Iterator[str]:
    yield phrases.model_of(target)
    if target.forecast is not None:
        yield f"  Forecast  {phrases.forecast_of(target, unit)}"
    if target.runs:
        yield f"  Observed  {phrases.observation_of(target, unit)}"
    if target.against_baseline:
        yield f"  Against the baseline  {phrases.difference_of(target.against_baseline)}"
    yield from (f"  {line}" for line in table_of(phrases.task_rows(target)) if line)


def _comparison_row(compared: Comparison) -> phrases.Row:
    return {
        "FLOPs": f"{compared.flops:.3g}",
        "Better law": f"{compared.better} ({compared.better_loss:.4f})",
        "Worse law": f"{compared.worse} ({compared.worse_loss:.4f})",
        "Compute to match": f"{compared.compute_multiple:.2f}x" if compared.compute_multiple else "out of range",
        "Beyond the intervals": "yes" if compared.significant else "no",
    }
