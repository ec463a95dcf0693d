"""What goes into a report, as plain values. They are its step's config, so it is written again when any changes."""

from collections.abc import Iterator
from typing import Any

from marin_steps import ArtifactStep, StepContext

from experiments.runs import Arm, Measured, Part
from experiments.runs.staleness import stale_notes
from experiments.studies.ladder.study import LadderStudy
from experiments.workflow.order import Workflow
from experiments.workflow.outcome import ArmOutcome, findings_of
from experiments.workflow.report.figures import Curve
from experiments.workflow.report.page import ArmPage, ReportConfig, write_ladder_report
from experiments.workflow.report.run_table import run_rows


def report_step(workflow: Workflow) -> ArtifactStep[None]:
    ladder, findings = workflow.ladder, findings_of(workflow)
    mixtures = {arm.name: workflow.makers.mixture_of(arm.name) for arm in workflow.arms}
    rows = tuple(tuple(row.items()) for row in run_rows(workflow.measured, mixtures, ladder.metric))
    arms = tuple(_arm_page(workflow, study, findings.mixtures[study.arm.name]) for study in workflow.studies)
    stale = tuple(stale_notes(entry for entry in workflow.lab.stale.values() if entry.name != "report"))
    chance = dict(sorted((name, task.chance) for each in workflow.measured for name, task in each.tasks.items()))
    artifacts = tuple((step.name, step.version, step.fingerprint()) for step in dict.fromkeys(_artifacts(workflow)))

    def build_config(ctx: StepContext) -> ReportConfig:
        return ReportConfig(ladder.title, findings, arms, rows, stale, chance, artifacts, ctx.output_path)

    return ArtifactStep("report", "1", write_ladder_report, build_config)


def _arm_page(workflow: Workflow, study: LadderStudy, outcome: ArmOutcome) -> ArmPage:
    metric, measured = workflow.ladder.metric, study.measured
    budgets = tuple(aim.target.flops for aim in study.aims if aim.target.flops and not aim.question)
    # The page fits its records again. The law of optimal runs rests on the sweep, and other forecasts on every run.
    is_by_law = bool(budgets and study.beside)
    records = [each.record(metric) for each in study.sweep] if is_by_law else study.records
    shown = [aim for aim in study.aims if aim.expected and not (is_by_law and aim.question)]
    longest = max(measured, key=lambda each: each.run.tokens, default=None)
    return ArmPage(
        name=study.arm.name,
        recipe=_recipe_text(workflow, study.arm),
        notes=tuple(note for note in outcome.warnings if not study.analysis or note not in study.analysis.warnings),
        records=tuple(records) if study.analysis else (),
        budgets=budgets,
        models=tuple(aim.question for aim in shown if aim.question),
        observed=tuple(each.record(metric) for aim in shown for each in aim.measured),
        curves=tuple(_curve(each) for each in measured if each.run.role in ("sweep", "target")),
        longest_run=longest.run.name if longest else "",
        sources=longest.result.sources if longest else (),
    )


def _curve(measured: Measured) -> Curve:
    run = measured.run
    return Curve(run.budget or run.flops, run.role == "target", measured.result.curve)


def _recipe_text(workflow: Workflow, arm: Arm) -> str:
    choice, recipe = workflow.makers.variants[arm.name].laid_over(workflow.ladder.recipe), arm.recipe

    def described(part: Part | None, usual: str) -> str:
        name = (part.name if part and part.name else usual).rpartition("/")[2]
        return name + (f" ({_listed(dict(part.settings))})" if part and part.settings else "")

    return (
        f"The {choice.name} recipe"
        + (f" with {_listed(choice.overrides)}" if choice.overrides else "")
        + ", and tuned rates" * bool(recipe.tuned)
        + f". Model: {described(recipe.model, 'Qwen3 decoder')}. Optimizer: {described(recipe.optimizer, 'adamh')}. "
        f"Schedule: {described(recipe.schedule, 'wsd')}. Rows of {recipe.seq_len:,} tokens from a vocabulary of "
        f"{recipe.heuristic.vocab_size:,}, in {recipe.numerics.compute_dtype}."
    )


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in sorted(settings.items()))


def _artifacts(workflow: Workflow) -> Iterator[ArtifactStep[Any]]:
    for corpus in workflow.makers.corpora.values():
        yield corpus.tokenizer
        for steps in corpus.texts, corpus.held_out, corpus.caches:
            yield from (steps[name] for name in sorted(steps))
    yield from (each.trial.training for each in workflow.measured)
    yield from (study.fit for study in workflow.studies if study.fit)
