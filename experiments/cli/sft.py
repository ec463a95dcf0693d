"""`delphi sft` and `delphi chat`."""

import collections
import dataclasses
import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from marin_steps import StepRunner

from experiments.cli import options
from experiments.cli.ladder import USUAL_FILE
from experiments.errors import LadderError
from experiments.offline.docstring_chats import LOOKUP, docstring_chats_step
from experiments.runs import Hardware, Lab
from experiments.sft.chat import Chat
from experiments.sft.inputs import BaseModel, adopt_by_content, saved_base, trained_base
from experiments.sft.latest import note_latest, read_latest
from experiments.sft.rows import read_chats
from experiments.sft.settings import Chooser
from experiments.sft.study import FineTuning, SftOutcome
from experiments.workflow.choosing import best_target, finished_run
from experiments.workflow.file import read_ladder
from experiments.workflow.opening import open_workflow
from experiments.workflow.order import Workflow
from experiments.workflow.running import run_workflow

_COUNT, _POSITIVE = click.IntRange(min=1), click.FloatRange(min=0, max=1e6, min_open=True)


@click.command()
@click.argument("chats", nargs=-1)
@click.option("--model", help="A ladder file, a run's folder, a transformers folder or a Hub name.")
@click.option("--run", "wanted", help="A ladder's run, as for `delphi export`. By default, its best largest target.")
@click.option("--validation", multiple=True, help="Held-out chats. By default, 5% of CHATS and at most 500.")
@click.option("--seq-len", type=click.IntRange(min=2), help="Tokens in a row. Longer conversations are dropped.")
@click.option("--batch-size", type=_COUNT, help="Rows in a step.")
@click.option("--epochs", type=_POSITIVE)
@click.option("--learning-rate", type=_POSITIVE)
@click.option("--prompts", type=_COUNT, help="The most held-out prompts on which to check the model's turns.")
@click.option("--max-new-tokens", type=_COUNT, help="The longest turn in that check.")
@click.option("--gpus", type=click.IntRange(min=0), default=0, help="GPUs of this machine to fine-tune on.")
@options.store
@options.stale
@options.as_json
def sft(
    chats: tuple[str, ...],
    model: str | None,
    wanted: str | None,
    validation: tuple[str, ...],
    gpus: int,
    store: str | None,
    stale: Any,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Fine-tune a model on CHATS, files or folders of conversations, and export it for transformers.

    By default the model is the built-in ladder's, and the chats are tool calls made from installed docstrings.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"  # Accelerators are for the workers.
    trained = [adopt_by_content("chats/own", path) for path in chats] or [docstring_chats_step()]
    held_out = [adopt_by_content("chats/own", path) for path in validation]
    # A bad row should be named now, and not after a model was fetched or a ladder trained.
    collections.deque(read_chats([*chats, *validation]), maxlen=0)
    if model and not options.is_ladder_file(model, wanted):
        base = saved_base(model)
    else:
        if not model and USUAL_FILE.exists():
            click.echo(f"Note: this is the built-in ladder. To use {USUAL_FILE}, give it as --model.", err=True)
        workflow = open_workflow(model, store, stale)
        base, store = _from_ladder(workflow, wanted, model or "the built-in ladder"), workflow.lab.runner.prefix

    lab = Lab(store, Hardware(gpus=gpus), stale=stale, owner="delphi sft")
    given = {key: value for key, value in chosen.items() if value is not None}
    chooser = Chooser(given, base.params, has_own_chats=bool(chats))
    outcome = lab.follow(FineTuning(lab, base, trained, held_out, chooser).rounds())
    note_latest(lab.runner.prefix, outcome.model, None if chats else [LOOKUP])
    text = "\n".join(_text(outcome, lab.runner.prefix))
    click.echo(json.dumps(dataclasses.asdict(outcome), indent=2) if as_json else text)


@click.command()
@click.argument("model", required=False)
@click.option("--system", help="The system message.")
@click.option("--tools", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A JSON list of tools.")
@click.option("--temperature", type=click.FloatRange(min=0, max=100), default=0.0, show_default=True)
@click.option("--max-new-tokens", type=_COUNT, default=256, show_default=True)
@click.option("--gpu", is_flag=True, help="Run the model on this machine's GPU.")
@options.store
def chat(
    model: str | None, system: str | None, tools: Path | None, gpu: bool, store: str | None, **sampling: Any
) -> None:
    """Talk to MODEL, a folder that `delphi sft` exported. By default it is the latest in the store, or a ladder file's.

    Each line is a message. After a tool call, the next line is the tool's result. Ctrl-D ends.
    """
    os.environ.setdefault("JAX_PLATFORMS", "cuda" if gpu else "cpu")
    offered = None
    if model and options.is_ladder_file(model):
        store, model = store or read_ladder(model).store, None
    if model is None:
        model, offered = read_latest(StepRunner(store).prefix)
    if tools:
        try:
            offered = json.loads(tools.read_bytes())
        except (ValueError, RecursionError) as error:
            raise LadderError(f"{tools} is not JSON: {error}.") from error
    click.echo(f"Model: {model}", err=True)
    Chat(model, system, offered, **sampling).converse()


def _from_ladder(workflow: Workflow, wanted: str | None, name: str) -> BaseModel:
    """A run that is named must be finished. Otherwise, what the store lacks of the ladder is built first."""
    if wanted:
        return trained_base(workflow.lab, finished_run(workflow, wanted), name)
    if not workflow.ladder.targets:
        raise LadderError("The ladder has no target to fine-tune. Add one, or name one of its runs with --run.")
    run_workflow(workflow)
    return trained_base(workflow.lab, best_target(workflow).trial, name)


def _text(outcome: SftOutcome, store: str) -> Iterator[str]:
    data, tuned, turns = outcome.data, outcome.tuned, outcome.turns
    yield f"\nFine-tuned {outcome.base}."
    yield f"Trained for {tuned.steps:,} steps on {data.conversations:,} conversations ({data.padding:.0%} padding)."
    if tuned.fresh_ids:
        yield f"Chat markers that the model had never learnt, and that were started anew: {len(tuned.fresh_ids)}."
    yield f"Loss on {data.held_out:,} held-out chats: {tuned.loss_before:.4f} before, {tuned.loss_after:.4f} after."
    share = turns.well_formed / max(1, turns.prompts)
    empty = f" Another {turns.empty} are empty." if turns.empty else ""
    yield f"Well-formed turns: {turns.well_formed} of {turns.prompts} held-out prompts ({share:.1%}).{empty}"
    if turns.calls_expected:
        yield (
            f"Of {turns.calls_expected} turns that should call a tool, {turns.right_tools} name the right one "
            f"and {turns.right_calls} also have the right arguments."
        )
    yield from (f"Warning: {warning}" for warning in outcome.warnings)
    yield f"Replies: {outcome.replies}"
    yield f"Model: {outcome.model}"
    yield f"To talk to it: delphi chat --store {shlex.quote(store)}"
