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
import fsspec
from marin_steps import Resources, StepRunner

from experiments.cli import options
from experiments.errors import LadderError
from experiments.offline.docstring_chats import LOOKUP, docstring_chats_step
from experiments.runs import Hardware, Lab
from experiments.sft.chat import Chat
from experiments.sft.inputs import TINY_PARAMS, BaseModel, adopt_by_content, base_model
from experiments.sft.rows import read_chats
from experiments.sft.stages import FOR_BUILT_IN_CHATS, FOR_TINY_MODEL, Settings, SftOutcome, run_sft
from experiments.workflow.choosing import best_target
from experiments.workflow.opening import open_workflow
from experiments.workflow.order import Workflow
from experiments.workflow.running import run_workflow

# A note in the store of which model `delphi sft` gave last, so that `delphi chat` needs no argument.
_LATEST = "sft/latest.json"
_COUNT, _POSITIVE = click.IntRange(min=1), click.FloatRange(min=0, max=1e6, min_open=True)


@click.command()
@click.argument("chats", nargs=-1)
@click.option("--model", help="A ladder file, a run's folder, a transformers folder or a Hub name.")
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
    trained = [adopt_by_content("chats/own", path) for path in chats] or [docstring_chats_step()]
    held_out = [adopt_by_content("chats/own", path) for path in validation]
    if model and not model.lower().endswith(".toml"):
        base = base_model(model)
    else:
        workflow = open_workflow(model, store, stale)
        store = workflow.lab.runner.prefix
        # A bad row should be named now, and not after the ladder has trained.
        collections.deque(read_chats([*chats, *validation]), maxlen=0)
        base = _largest_target(workflow)
    given = {key: value for key, value in chosen.items() if value is not None}
    settings = Settings(
        **{**(FOR_TINY_MODEL if base.is_tiny else {}), **({} if chats else FOR_BUILT_IN_CHATS), **given}
    )

    hardware = Hardware(gpus=gpus)
    resources = Resources(cpus=hardware.local_cores, gpus=gpus)
    lab = Lab(store, hardware, stale=stale)
    outcome, runner = run_sft(base, trained, held_out, settings, resources, lab), lab.runner
    with fsspec.open(f"{runner.prefix}/{_LATEST}", "wt") as file:
        json.dump(
            {"model": outcome.model.removeprefix(f"{runner.prefix}/"), "tools": None if chats else [LOOKUP]}, file
        )
    click.echo(
        json.dumps(dataclasses.asdict(outcome), indent=2) if as_json else "\n".join(_text(outcome, runner.prefix))
    )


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
    """Talk to MODEL, a folder that `delphi sft` exported: by default the store's latest.

    Each line is a message. After a tool call, the next line is the tool's result. Ctrl-D ends.
    """
    os.environ.setdefault("JAX_PLATFORMS", "cuda" if gpu else "cpu")
    offered = None
    if model is None:
        prefix = StepRunner(store).prefix
        try:
            with fsspec.open(f"{prefix}/{_LATEST}") as file:
                latest = json.load(file)
        except FileNotFoundError:
            raise LadderError(f"{prefix} has no chat model yet. Run `delphi sft`, or give a model's folder.") from None
        model, offered = f"{prefix}/{latest['model']}", latest["tools"]
    if tools:
        try:
            offered = json.loads(tools.read_bytes())
        except ValueError as error:
            raise LadderError(f"{tools} is not JSON: {error}.") from error
    click.echo(f"Model: {model}", err=True)
    Chat(model, system, offered, **sampling).converse()


def _largest_target(workflow: Workflow) -> BaseModel:
    """What the store lacks of the ladder is built first."""
    if not workflow.ladder.targets:
        raise LadderError("The ladder has no target to fine-tune. Add one, or give a run's folder as --model.")
    run_workflow(workflow)
    best = best_target(workflow)
    if divergence := best.result.divergence:
        raise LadderError(f"{best.run.name} left no model to fine-tune. {divergence}")
    return BaseModel(best.trial.training, is_run=True, has_chatted=False, is_tiny=best.run.params <= TINY_PARAMS)


def _text(outcome: SftOutcome, store: str) -> Iterator[str]:
    data, tuned, turns = outcome.data, outcome.tuned, outcome.turns
    yield f"\nTrained for {tuned.steps:,} steps on {data.conversations:,} conversations ({data.padding:.0%} padding)."
    if data.too_long or data.unsupervised:
        yield f"Dropped {data.too_long:,} longer than a row (see --seq-len), and {data.unsupervised:,} with no reply."
    yield f"Loss on {data.held_out:,} held-out chats: {tuned.loss_before:.4f} before, {tuned.loss_after:.4f} after."
    share = turns.well_formed / max(1, turns.prompts)
    yield f"Well-formed turns: {turns.well_formed} of {turns.prompts} held-out prompts ({share:.1%})."
    if turns.calls_expected:
        yield (
            f"Of {turns.calls_expected} turns that should call a tool, {turns.right_tools} name the right one "
            f"and {turns.right_calls} also have the right arguments."
        )
    yield f"Replies: {outcome.replies}"
    yield f"Model: {outcome.model}"
    yield f"To talk to it: delphi chat --store {shlex.quote(store)}"
