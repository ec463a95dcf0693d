"""What a ladder leaves for people: a page, its figures, and a table of its runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from marin_steps import ArtifactStep

from experiments.files import open_file
from experiments.runs import Part, Run, Variant
from experiments.runs.run_log import Spike
from experiments.runs.staleness import stale_notes
from experiments.studies.sections import AnySection, Row, Section, table, warnings_section
from experiments.workflow.run_table import run_rows, write_run_table
from experiments.workflow.variants import variant_tables
from experiments.workflow.walk import Progress, Workflow

REPORT_FILE, RUNS_FILE = "report.html", "runs.csv"


@dataclass(frozen=True)
class Report:
    """A step's config, so the report is written again whenever any of it changes."""

    title: str
    sections: tuple[AnySection, ...]
    runs: tuple[tuple[tuple[str, Any], ...], ...]
    """Each row of runs.csv as pairs, since a mapping's order is in no fingerprint."""
    folder: str


def sections_of(workflow: Workflow, progress: Progress) -> list[AnySection]:
    """The answers, with the last study's first. Then all warnings as one section, and then the rest."""
    by_study = [list(result.sections()) for result in progress.state.results.values()][::-1]
    answers, warnings, rest = [], [*stale_notes(workflow.lab.stale.values())], []
    for section in (section for sections in by_study for section in sections):
        if isinstance(section, Section) and section.kind == "answer":
            answers.append(section)
        elif isinstance(section, Section) and section.kind == "warning":
            warnings.append(section.text)
        else:
            rest.append(section)
    if rows := [_spike_row(run, spike) for run, spike in spikes(progress)]:
        text = "Steps at which the training loss jumped. `delphi rows` shows what a run read there."
        rest.append(Section("detail", "Spikes", text, table=table(rows)))
    return [*answers, *warnings_section(warnings), *rest]


def spikes(progress: Progress) -> list[tuple[Run, Spike]]:
    runs = {each.trial.training: each for each in progress.measured}
    return [(each.run, spike) for each in runs.values() for spike in each.result.spikes]


def report_step(workflow: Workflow, progress: Progress) -> ArtifactStep[None]:
    variants = progress.state.variants
    recipes = table(_recipe_row(workflow, variant) for variant in variants)
    fingerprints = "A fingerprint is the SHA-256 of what a step was asked for. The folder is within the store."
    sections = (
        *sections_of(workflow, progress),
        Section("detail", "Recipes", table=recipes),
        Section("detail", "Artifacts", fingerprints, table=table(_artifact_rows(workflow, progress))),
    )
    rows = run_rows(progress.measured, {variant.name: variant.mixture for variant in variants}, workflow.ladder.metric)
    pairs, title = tuple(tuple(row.items()) for row in rows), workflow.ladder.title
    return ArtifactStep(
        "report", "1", write_report, lambda ctx: Report(title, sections, pairs, ctx.output_path), quiet=True, cheap=True
    )


def write_report(report: Report) -> None:
    from marin_scaling.report import render_page

    write_run_table([dict(row) for row in report.runs], f"{report.folder}/{RUNS_FILE}")
    drawn = [section for each in report.sections for section in each.draw()]
    page = render_page(report.title, drawn)
    files = {REPORT_FILE: page.html} | {f"figures/{name}": svg for name, svg in page.figures.items()}
    for name, text in files.items():
        with open_file(f"{report.folder}/{name}", "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
    if drawn[0].number and drawn[0].figures:
        with open_file(f"{report.folder}/figure.png", "wb") as file:
            drawn[0].figures[0].savefig(file, format="png", dpi=200)


def _spike_row(run: Run, spike: Spike) -> Row:
    losses = {"Loss": f"{spike.loss:.3f}", "Before": f"{spike.usual:.3f}"}
    return {"Run": f"{run.label}/{run.name}", "Step": spike.step, **losses, "Worst source": spike.source or ""}


def _recipe_row(workflow: Workflow, variant: Variant) -> Row:
    ladder, recipe = workflow.ladder, variant.recipe
    choice = variant_tables(ladder)[variant.name].laid_over(ladder.recipe)
    return {
        "Variant": variant.name,
        "Recipe": _with_settings(choice.name, choice.overrides) + (", tuned" if recipe.tuned else ""),
        "Model": "that of `init`" if recipe.base else _part(recipe.model, "dense"),
        "Optimizer": _part(recipe.optimizer, "adamh"),
        "Schedule": _part(recipe.schedule, "wsd"),
        "Row length": f"{recipe.seq_len:,}",
        "Vocabulary": f"{recipe.heuristic.vocab_size:,}",
        "Precision": recipe.numerics.compute_dtype,
    }


def _part(part: Part | None, default: str) -> str:
    name = part.name if part and part.name else default
    return _with_settings(name.rpartition("/")[2], dict(part.settings) if part else {})


def _with_settings(name: str, settings: dict[str, Any]) -> str:
    listed = ", ".join(f"{key} = {value}" for key, value in sorted(settings.items()))
    return f"{name} ({listed})" if listed else name


def _artifact_rows(workflow: Workflow, progress: Progress) -> Iterator[Row]:
    steps: list[ArtifactStep[Any]] = []
    for corpus in workflow.corpora:
        steps.append(corpus.tokenizer)
        for by_source in corpus.texts, corpus.held_out, corpus.cleanings, corpus.caches:
            steps += [by_source[name] for name in sorted(by_source)]
    steps += [each.trial.training for each in progress.measured]
    for step in dict.fromkeys(steps):
        yield {
            "Step": step.label or step.name,
            "Folder": workflow.lab.runner.key(step),
            "Fingerprint": step.fingerprint(),
        }
