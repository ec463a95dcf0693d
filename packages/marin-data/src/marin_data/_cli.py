"""The `marin-data` command."""

import json
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, get_args

import click

from marin_data import (
    BlockShuffleConfig,
    DataError,
    DatasetComponent,
    LmDataConfig,
    TokenizeConfig,
    TokenizedCache,
    tokenize,
)
from marin_data._cache.finished import Cache
from marin_data._cache.layout import SPLITS
from marin_data._order.shuffle import Shuffle
from marin_data._text.documents import Format

Command = Callable[..., None]

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DataError as error:
            raise click.ClickException(_printable(str(error))) from error
        except BrokenExecutor as error:
            message = "A worker died, perhaps for lack of memory. Run this again, with fewer --workers, to resume."
            raise click.ClickException(message) from error


@click.group(cls=_Commands)
@click.version_option(package_name="marin-data")
def main() -> None:
    """Build token caches, and look inside caches and mixtures."""


@main.command("tokenize", context_settings={"show_default": True})
@click.argument("train_paths", nargs=-1, metavar="PATH...")
@click.option("--cache", "cache_path", required=True, help="The folder to build, local or on s3:// or gs://.")
@click.option("--tokenizer", required=True, help="A Hub name, a tokenizer.json, or a folder that holds one.")
@click.option("--text-key", default=TokenizeConfig.text_key, help="The JSON key or Parquet column with the text.")
@click.option("--validation", "validation_paths", multiple=True, metavar="PATH", help="Validation input; repeatable.")
@click.option("--validation-share", default=TokenizeConfig.validation_share, help="Held out if no --validation.")
@click.option("--format", type=click.Choice(get_args(Format)), help="Read every file as this, whatever its suffix.")
@click.option("--add-eos/--no-add-eos", default=TokenizeConfig.add_eos, help="End each document with EOS.")
@click.option("--add-bos/--no-add-bos", default=TokenizeConfig.add_bos, help="Start each document with BOS.")
@click.option("--eos-token", help="The EOS token, if the tokenizer does not name one.")
@click.option("--bos-token", help="The BOS token, if the tokenizer does not name one.")
@click.option("--skip-bad-records", is_flag=True, help="Count and leave out records that cannot be read.")
@click.option("--shard-bytes", default=TokenizeConfig.shard_bytes, help="Input in a shard.")
@click.option("--workers", default=1, type=click.IntRange(1), help="Processes that build shards.")
@_json_option
def tokenize_command(workers: int, as_json: bool, **settings: Any) -> None:
    """Tokenize files, folders or globs into a cache. Run it again to resume."""
    from rich.console import Console
    from rich.progress import Progress

    config = TokenizeConfig(**settings)
    console = Console(stderr=True)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) if workers > 1 else nullcontext()
    with pool as executor, Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Tokenizing", total=1)
        tokenize(config, executor, progress=lambda done: bar.update(task, completed=done))
    _describe(config.cache_path, as_json)


@main.command()
@click.argument("cache")
@_json_option
def describe(cache: str, as_json: bool) -> None:
    """Print a cache's sizes and settings."""
    _describe(cache, as_json)


@main.command()
@click.argument("cache")
def verify(cache: str) -> None:
    """Check every file of a cache against its hash."""
    opened = TokenizedCache(cache)
    opened.verify()
    click.echo(f"{cache} is intact: {sum(map(opened.num_tokens, SPLITS)):,} tokens match their hashes.")


def _mixture_options(command: Command) -> Command:
    options = [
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
        _json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@main.command("mixture")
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
    _print_table(
        ["source", "share", "tokens", "available", "epochs"],
        ([s.name, f"{s.share:.3%}", f"{s.tokens:,}", f"{s.available_tokens:,}", f"{s.epochs:,.3f}"] for s in usage),
    )
    click.echo(f"seed: {config.seed}")


@main.command()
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
        click.echo(_printable(f"== tokens {segment.start}-{segment.stop} of {segment.source}: {origin}"))
        click.echo(_printable(segment.text))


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


def _describe(path: str, as_json: bool) -> None:
    cache = Cache(path)
    manifest = cache.manifest
    splits = {split: {size: cache.total(split, size) for size in ("documents", "tokens", "bytes")} for split in SPLITS}
    facts = {
        "kind": manifest["kind"],
        "shards": len(manifest["shards"]),
        "tokenizer": manifest["tokenizer"]["identity"],
        "vocab_size": manifest["tokenizer"]["vocab_size"],
        **(manifest.get("settings") or {"row_length": cache.row_length}),
        "skipped": manifest["skipped"],
    }
    if as_json:
        click.echo(json.dumps({"splits": splits} | facts))
        return
    rows = ([split, *(f"{size:,}" for size in sizes.values())] for split, sizes in splits.items())
    _print_table(["split", "documents", "tokens", "text bytes"], rows)
    facts["skipped"] = ", ".join(f"{count:,} {kind}" for kind, count in manifest["skipped"].items())
    for name, value in facts.items():
        click.echo(f"{name}: {value}")


def _print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        numbers = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        click.echo("  ".join([name.ljust(widths[0]), *numbers]))


def _printable(text: str) -> str:
    """Web text holds control characters, and a terminal would obey them."""
    return "".join(c if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else f"\\x{ord(c):02x}" for c in text)
