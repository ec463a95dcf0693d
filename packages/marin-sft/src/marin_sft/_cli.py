"""The `marin-sft` command."""

import dataclasses
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import click

from marin_sft._errors import ChatError
from marin_sft._format.layout import TrainOn, lay_out
from marin_sft._format.markers import join_pieces
from marin_sft._reading.columns import KEYS, Columns
from marin_sft._reading.conversations import Conversation, read_conversations
from marin_sft._summary import summarise
from marin_sft._tokenizer.encoder import ChatEncoder
from marin_sft._tokenizer.prepare import prepare_tokenizer

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_files = click.argument("files", nargs=-1, required=True)
_tokenizer = click.option("--tokenizer", metavar="SOURCE", help="A Hub name, a tokenizer.json or its folder.")
_train_on = click.option(
    "--train-on", type=click.Choice(["all", "last"]), default="all", help="Which assistant turns are supervised."
)


def _parse_columns(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> Columns:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("expected MEANING=KEY, as in reply=solution")
    return dict(pair.split("=", 1) for pair in pairs)


_columns = click.option(
    "--columns",
    multiple=True,
    metavar="MEANING=KEY",
    callback=_parse_columns,
    help=f"The key that holds a row's {', '.join(KEYS)}. Repeat it for each. An empty KEY means none.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ChatError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
def main() -> None:
    """Look at chat data as a model will see it, in the Delphi format.

    FILES are JSONL, JSON or Parquet files, or folders of them, in the OpenAI, Anthropic, ShareGPT, Alpaca or
    prompt-completion layout.
    """


@main.command()
@_files
@_columns
@click.option("--row", type=click.IntRange(min=1), default=1, help="Which conversation, counted from 1.")
@_tokenizer
@_train_on
@click.option("--color/--no-color", default=None, help="By default, colour is used on a terminal, else ⟦brackets⟧.")
def show(
    files: tuple[str, ...], columns: Columns, row: int, tokenizer: str | None, train_on: TrainOn, color: bool | None
) -> None:
    """Show a conversation, with what is supervised in green."""
    conversation = _nth(read_conversations(files, columns=columns), row)
    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if tokenizer:
        encoder = _encoder(tokenizer)
        example = encoder.encode(conversation.messages, conversation.tools, train_on=train_on)
        runs = groupby(zip(example.tokens, example.loss_weight, strict=True), lambda pair: pair[1])
        spans = [(encoder.decode([id_ for id_, _ in run]), float(weight)) for weight, run in runs]
        size = f": {len(example.tokens):,} tokens, {(example.loss_weight > 0).sum():,} supervised"
    else:
        laid_out = lay_out(conversation.messages, conversation.tools, train_on)
        spans, size = [(join_pieces(span.pieces), span.weight) for span in laid_out], ""
    click.echo(conversation.origin + size, err=True)
    # As bytes, since the locale's encoding may lack the conversation's characters.
    click.echo("".join(_highlight(text, weight, color) for text, weight in spans).encode())


@main.command()
@_files
@_columns
@_tokenizer
@click.option("--seq-len", type=click.IntRange(min=1), default=4096, help="The row length, to count rows and drops.")
@_train_on
@click.option("--skip-bad-rows", is_flag=True, help="List and count bad rows, and go on.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def summary(
    files: tuple[str, ...],
    columns: Columns,
    tokenizer: str | None,
    seq_len: int,
    train_on: TrainOn,
    skip_bad_rows: bool,
    as_json: bool,
) -> None:
    """Check and count a data set. With --tokenizer, count its tokens and packed rows too."""
    bad_rows = 0

    def skip(error: ChatError) -> None:
        nonlocal bad_rows
        bad_rows += 1
        click.echo(f"Skipped {error}", err=True)

    encoder = _encoder(tokenizer) if tokenizer else None
    conversations = read_conversations(files, columns=columns, on_bad_row=skip if skip_bad_rows else None)
    hidden = not sys.stderr.isatty()
    with click.progressbar(
        conversations, label="Reading", show_pos=True, file=sys.stderr, hidden=hidden, update_min_steps=100
    ) as counted:
        figures = summarise(counted, encoder, train_on, seq_len)
    if not figures:
        raise ChatError(f"None of the {bad_rows:,} rows is a usable conversation.")
    figures["bad_rows"] = bad_rows
    if as_json:
        click.echo(json.dumps(figures))
        return
    for name, value in figures.items():
        click.echo(f"{name.replace('_', ' '):<30}{value:>15{'.2%' if name == 'padding' else ','}}")


@main.command()
@click.argument("source")
@click.argument("folder")
def prepare(source: str, folder: str) -> None:
    """Write a chat tokenizer to FOLDER, and print its ids as JSON.

    SOURCE is a Hub name, a tokenizer.json or its folder.
    """
    click.echo(json.dumps(dataclasses.asdict(prepare_tokenizer(source, folder))))


def _encoder(source: str) -> ChatEncoder:
    with tempfile.TemporaryDirectory() as folder:
        prepare_tokenizer(source, folder)
        return ChatEncoder(folder)


def _nth(conversations: Iterator[Conversation], row: int) -> Conversation:
    number = 0
    for number, conversation in enumerate(conversations, 1):
        if number == row:
            return conversation
    raise ChatError(f"There is no row {row:,}: the last is {number:,}.")


def _highlight(text: str, weight: float, color: bool) -> str:
    # Escapes in the data must not be able to recolour or rewrite the terminal.
    text = _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    if not weight:
        return text
    note = "" if weight == 1 else f"×{weight:g}"
    if not color:
        return f"⟦{text}⟧{note}"
    # A newline has no colour to show.
    return click.style(text.replace("\n", "↵\n"), fg="green", bold=True) + (note and click.style(note, fg="yellow"))
