"""The commands that look into a ladder's runs, and check them."""

import json
from pathlib import Path
from typing import BinaryIO

import click
from marin_steps import StepRunner

from experiments.cli import options
from experiments.cli.ladder import workflow_of
from experiments.workflow.file import default_ladder, read_ladder
from experiments.workflow.opening import ladder_file
from experiments.workflow.report import sections_of
from experiments.workflow.status import list_runs, read_list, status_section, statuses
from experiments.workflow.terminal import sections_text
from experiments.workflow.walk import recall


@click.command(short_help="Say how far a ladder's runs are.")
@options.ladder_file
@options.store
@options.as_json
@click.option("--report", type=click.File("wb"), help="Also write the report so far to this HTML file.")
def status(file: Path | None, store: str | None, as_json: bool, report: BinaryIO | None) -> None:
    """Say what is running, how far it is and whether it is on track. The store is only read."""
    ladder = read_ladder(found) if (found := ladder_file(file)) else default_ladder()
    runner = StepRunner(store or ladder.store)
    listed = read_list(ladder, runner)
    if listed is None or report:
        workflow = workflow_of(file, store, only_to_read=True)
        listed = list_runs(workflow, progress := recall(workflow))
    runs = statuses(listed, runner)
    if report:
        from marin_scaling.report import render_page

        sections = [drawn for each in (status_section(runs), *sections_of(workflow, progress)) for drawn in each.draw()]
        report.write(render_page(ladder.title, sections).html.encode(errors="backslashreplace"))
    click.echo(json.dumps({"runs": runs}, indent=2) if as_json else "\n".join(sections_text([status_section(runs)])))
