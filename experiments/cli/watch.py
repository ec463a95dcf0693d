"""The commands that look into a ladder's runs, and check them."""

import json
import tempfile
from pathlib import Path
from typing import BinaryIO

import click
from marin_steps import StepRunner

from experiments.cli import options
from experiments.cli.ladder import workflow_of
from experiments.errors import LadderError
from experiments.runs.card import versions
from experiments.verifying.lock import lock_path, read_lock, write_lock
from experiments.verifying.replay import replay
from experiments.verifying.verify import verify_against
from experiments.wording import counted
from experiments.workflow.choosing import started_run
from experiments.workflow.file import default_ladder, read_ladder
from experiments.workflow.opening import ladder_file
from experiments.workflow.report import sections_of
from experiments.workflow.rows import rows_at, rows_text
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


@click.command(short_help="Show the text that a run read at a step.")
@options.ladder_file
@click.option("--run", "wanted", help="As for `delphi export`, but it may still be going.")
@click.option("--step", type=int, required=True, help="Steps count from 0.")
@options.store
@options.as_json
def rows(file: Path | None, wanted: str | None, step: int, store: str | None, as_json: bool) -> None:
    """Print the rows of one step, each with its source, and the file and line of each document in it."""
    workflow = workflow_of(file, store, only_to_read=True)
    found = rows_at(workflow.lab, started_run(workflow, wanted), step)
    click.echo(json.dumps({"rows": found}, indent=2) if as_json else "\n".join(rows_text(found)))


@click.command(short_help="Write a finished ladder's lock file.")
@options.ladder_file
@options.store
def lock(file: Path | None, store: str | None) -> None:
    """Write LADDER.lock beside the ladder file: the hashes of its inputs and rows, its forecasts and its results."""
    count = write_lock(workflow_of(file, store, only_to_read=True), path := lock_path(ladder_file(file)))
    click.echo(f"Wrote {path}, with {counted(count, 'run')}. Commit it beside the ladder file.")


@click.command(short_help="Check this copy of a ladder against its lock.")
@options.ladder_file
@click.option("--store", help="A store whose tokens and kept checkpoints to use, and whose results to check too.")
@click.option("--replay", "replays", is_flag=True, help="Also train a few steps of each run again.")
def verify(file: Path | None, store: str | None, replays: bool) -> None:
    """Check the text, code, tokenizer, rows and forecasts against LADDER.lock, and name the first that differs."""
    locked = read_lock(path := lock_path(ladder_file(file)))
    for name, version in versions().items():
        if version != locked["versions"].get(name):
            click.echo(f"Note: the lock was made with {name} {locked['versions'].get(name)}, and this is {version}.")
    with tempfile.TemporaryDirectory() as scratch:
        workflow = workflow_of(file, store or scratch, only_to_read=True)
        with workflow.lab.working():
            runs = verify_against(workflow, locked)
        click.echo(f"The inputs, the forecasts and the rows of {counted(len(runs), 'run')} match {path}.")
        outcomes = replay(workflow.lab, runs) if replays else []
    for name, stretch, agreement in outcomes:
        click.echo(f"{name}: steps {stretch['from']} to {stretch['to'] - 1} {agreement}.")
    for name in (entry["name"] for _, entry in runs if replays and not entry["replay"]):
        click.echo(f"{name} is not replayed: its log was gone when the lock was written.")
    for name, _, agreement in outcomes:
        if agreement == "do not agree":
            raise LadderError(f"The replay of {name} does not agree with the lock.")
