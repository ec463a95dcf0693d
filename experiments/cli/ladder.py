"""`delphi init`, `delphi plan` and `delphi run`."""

import json
from pathlib import Path
from typing import Any

import click
from marin_steps import StepRunner

from experiments.builder import Builder
from experiments.cli import options
from experiments.cli.workers import workers
from experiments.errors import LadderError
from experiments.ladder.display import outcome_json, outcome_text, plan_text
from experiments.ladder.file import TEMPLATES, default_ladder, read_ladder
from experiments.ladder.memory import memory_text
from experiments.ladder.outcome import run_ladder
from experiments.ladder.plan import plan_ladder
from experiments.ladder.settings import Ladder
from experiments.ladder.stages import Stages

USUAL_FILE = Path("LADDER.toml")

_ladder_file = click.argument("file", metavar="[LADDER.toml]", required=False, type=click.Path(path_type=Path))


@click.command()
@_ladder_file
@click.option("--template", type=click.Choice(["laptop", "gpu", "delphi"]), default="laptop", show_default=True)
def init(file: Path | None, template: str) -> None:
    """Write a commented ladder file."""
    file = file or USUAL_FILE
    try:
        with file.open("xb") as written:
            written.write((TEMPLATES / f"{template}.toml").read_bytes())
    except OSError as error:
        raise LadderError(f"Cannot write {file}: {error.strerror}.") from error
    click.echo(f"Wrote {file}. Edit it, and give it to `delphi plan` and `delphi run`.")


@click.command()
@_ladder_file
@options.store
@click.option(
    "--compile", "compile_", is_flag=True, help="Compile each target for its TPU slice, and print its memory."
)
def plan(file: Path | None, store: str | None, compile_: bool) -> None:
    """List a ladder's runs, their cost and what is cached. Nothing is trained."""
    stages = Stages(ladder := _ladder(file))
    planned = plan_ladder(stages, StepRunner(store or ladder.store))
    click.echo("\n".join(plan_text(planned, ladder)))
    if compile_:
        for line in memory_text([each.run for each in planned.runs if each.is_target], stages.recipe):
            click.echo(line)


@click.command()
@_ladder_file
@options.store
@options.stale
@options.as_json
def run(file: Path | None, store: str | None, stale: Any, as_json: bool) -> None:
    """Train a sweep, fit a law, forecast each target and train it. Without a file, a laptop-size ladder."""
    stages = Stages(ladder := _ladder(file))
    with workers(ladder.hardware, ladder.targets) as backend:
        outcome = run_ladder(stages, Builder(StepRunner(store or ladder.store, backend, on_stale=stale)))
    click.echo(json.dumps(outcome_json(outcome), indent=2) if as_json else "\n".join(["", *outcome_text(outcome)]))


def _ladder(file: Path | None) -> Ladder:
    if file:
        return read_ladder(file)
    if USUAL_FILE.exists():
        click.echo(f"Note: this is the built-in ladder. To use {USUAL_FILE}, name it on the command line.", err=True)
    return default_ladder()
