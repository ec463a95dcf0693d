"""The commands that look inside a mixture."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from marin_data._cli.terminal import json_option, options, print_table, printable
from marin_data._errors import DataError
from marin_data._mixture.config import DatasetComponent, LmDataConfig
from marin_data._order.shuffle import BlockShuffleConfig, Shuffle

_mixture_options = options(
    click.option(
        "--source",
        "sources",
        type=(str, str, float),
        multiple=True,
        required=True,
        metavar="NAME CACHE WEIGHT",
        help="A source; repeatable. NAME is name@version for one that a pipeline built.",
    ),
    click.option(
        "--stage",
        "stages",
        type=(int, str, float),
        multiple=True,
        metavar="ROW NAME WEIGHT",
        help="A weight in the stage that starts at ROW; repeatable. Sources not given there have weight 0.",
    ),
    click.option("--seq-len", type=int, required=True, help="Tokens in a row."),
    click.option("--shuffle", type=click.Choice(["block", "full", "none"]), default="block", show_default=True),
    click.option("--io-block-size", default=BlockShuffleConfig.io_block_size, show_default=True),
    click.option("--window-blocks", default=BlockShuffleConfig.window_blocks, show_default=True),
    click.option("--seed", type=int, help="By default it is derived from the mixture."),
    json_option,
)


@click.command("mixture")
@click.option("--rows", type=int, required=True, help="Rows in the run: steps times batch size.")
@click.option("--max-epochs", type=float, help="Fail if a source would be read more often than this.")
@_mixture_options
def mixture_command(rows: int, max_epochs: float | None, seq_len: int, as_json: bool, **options: Any) -> None:
    """Print each source's share, tokens and epochs in a run."""
    config = _mixture_config(max_epochs=max_epochs, **options)
    usage = config.open(seq_len, total_rows=rows).usage(rows)
    if as_json:
        click.echo(json.dumps({"seed": config.seed, "sources": [asdict(source) for source in usage]}))
        return
    print_table(
        ["source", "share", "tokens", "available", "epochs"],
        ([s.name, f"{s.share:.3%}", f"{s.tokens:,}", f"{s.available_tokens:,}", f"{s.epochs:,.3f}"] for s in usage),
    )
    click.echo(f"seed: {config.seed}")


@click.command()
@click.argument("row", type=int)
@_mixture_options
def row(row: int, seq_len: int, as_json: bool, **options: Any) -> None:
    """Print a row of a mixture as text, with the file and line of each document in it."""
    segments = _mixture_config(**options).open(seq_len, memory_bytes=0).trace(row)
    if as_json:
        click.echo(json.dumps([asdict(segment) for segment in segments]))
        return
    for segment in segments:
        origin = f"{segment.file}, line {segment.line}" if segment.file else "packed"
        click.echo(printable(f"== tokens {segment.start}-{segment.stop} of {segment.source}: {origin}"))
        click.echo(printable(segment.text))


def _mixture_config(
    sources: Sequence[tuple[str, str, float]],
    stages: Sequence[tuple[int, str, float]],
    shuffle: str,
    io_block_size: int,
    window_blocks: int,
    **settings: Any,
) -> LmDataConfig:
    components = {}
    weights: dict[int, dict[str, float]] = {}
    for label, path, _ in sources:
        name, _, version = label.partition("@")
        components[name] = DatasetComponent(path, version or None)
    for start, label, weight in [*((0, label, weight) for label, _, weight in sources), *stages]:
        name = label.partition("@")[0]
        if name in weights.setdefault(start, {}):
            raise DataError(f'Source "{name}" has two weights from row {start:,}. Give it one.')
        weights[start][name] = weight
    shuffles: dict[str, Shuffle] = {
        "block": BlockShuffleConfig(io_block_size, window_blocks),
        "full": "full",
        "none": False,
    }
    return LmDataConfig(components, weights.pop(0), schedule=weights, shuffle=shuffles[shuffle], **settings)
