"""The commands that build a cache, and look inside one."""

import json
import tempfile
from typing import Any

import click
from click.core import ParameterSource

from marin_data._build.tokenize import TokenizeConfig, tokenize
from marin_data._cache.finished import Cache, TokenizedCache
from marin_data._cache.layout import SPLITS
from marin_data._cache.statistics import statistics_of
from marin_data._cli.terminal import (
    json_option,
    options,
    print_table,
    printable,
    progress_bar,
    text_options,
    worker_pool,
)
from marin_data._errors import DataError
from marin_data._mixture.config import lm_mixture_data_config
from marin_data._mixture.validation import validation_set
from marin_data._tokenizer.text_encoder import TextEncoder

_TOKENIZER_HELP = "A Hub name, a tokenizer.json, or a folder that holds one."

_build_options = options(
    text_options,
    click.option("--validation", "validation_paths", multiple=True, metavar="PATH", help="Held out, not a share."),
    click.option("--add-eos/--no-add-eos", default=TokenizeConfig.add_eos, help="End each document with EOS."),
    click.option("--add-bos/--no-add-bos", default=TokenizeConfig.add_bos, help="Start each document with BOS."),
    click.option("--eos-token", help="The EOS token, if the tokenizer does not name one."),
    click.option("--bos-token", help="The BOS token, if the tokenizer does not name one."),
    click.option("--shard-bytes", default=TokenizeConfig.shard_bytes, help="Input in a shard."),
    click.option("--workers", default=1, type=click.IntRange(1), help="Processes that build shards."),
)


@click.command("tokenize", context_settings={"show_default": True})
@click.argument("train_paths", nargs=-1, metavar="PATH...")
@click.option("--cache", "cache_path", required=True, help="The folder to build, local or on s3:// or gs://.")
@click.option("--tokenizer", required=True, help=_TOKENIZER_HELP)
@_build_options
@json_option
def tokenize_command(as_json: bool, **settings: Any) -> None:
    """Tokenize files, folders or globs into a cache. Run it again to resume."""
    _describe(_build(**settings).path, as_json)


@click.command(context_settings={"show_default": True})
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--tokenizer", help=f"{_TOKENIZER_HELP} With it the paths are text, and without it one cache.")
@click.option("--seq-len", default=256, type=click.IntRange(1), help="Tokens in a row.")
@click.option("--rows", default=3, type=click.IntRange(0), help="Rows to print.")
@_build_options
@json_option
@click.pass_context
def show(context: click.Context, /, paths: list[str], seq_len: int, rows: int, as_json: bool, **settings: Any) -> None:
    """Show a source as the model will see it: its size, its lengths, its duplicates, and a few rows."""
    if settings["tokenizer"]:
        with tempfile.TemporaryDirectory() as scratch:
            _show(_build(train_paths=paths, cache_path=scratch, **settings), seq_len, rows, as_json)
        return
    try:
        cache = TokenizedCache(paths[0])
    except DataError as error:
        raise DataError(f"{error} To show text files, give --tokenizer.") from error
    if len(paths) > 1 or any(context.get_parameter_source(name) != ParameterSource.DEFAULT for name in settings):
        raise DataError("A cache is shown alone, and as it was built. Give only --seq-len, --rows and --json.")
    _show(cache, seq_len, rows, as_json)


@click.command()
@click.argument("cache")
@json_option
def describe(cache: str, as_json: bool) -> None:
    """Print a cache's sizes and settings."""
    _describe(cache, as_json)


@click.command()
@click.argument("cache")
def verify(cache: str) -> None:
    """Check every file of a cache against its hash."""
    opened = TokenizedCache(cache)
    opened.verify()
    click.echo(f"{cache} is intact: {sum(map(opened.num_tokens, SPLITS)):,} tokens match their hashes.")


def _build(workers: int, **settings: Any) -> TokenizedCache:
    config = TokenizeConfig(**settings)
    with worker_pool(workers) as executor, progress_bar("Tokenizing") as progress:
        return tokenize(config, executor, progress=progress)


def _describe(path: str, as_json: bool) -> None:
    cache = Cache(path)
    manifest = cache.manifest
    facts = {
        "kind": manifest["kind"],
        "shards": len(manifest["shards"]),
        "tokenizer": manifest["tokenizer"]["identity"],
        "vocab_size": manifest["tokenizer"]["vocab_size"],
        **(manifest.get("settings") or {"row_length": cache.row_length}),
        "skipped": manifest["skipped"],
    }
    if as_json:
        click.echo(json.dumps({"splits": _sizes(cache)} | facts))
        return
    _print_sizes(cache)
    facts["skipped"] = ", ".join(f"{count:,} {kind}" for kind, count in manifest["skipped"].items())
    for name, value in facts.items():
        click.echo(f"{name}: {json.dumps(value) if name in ('template', 'separator') else value}")


def _show(source: TokenizedCache, seq_len: int, rows: int, as_json: bool) -> None:
    cache = Cache(source.path)
    split = "train" if cache.parts("train") else "validation"
    found, texts = statistics_of(cache, split), _decoded_rows(source, cache.row_length or seq_len, rows)
    if as_json:
        facts = {"lengths": found.lengths, "duplicate_share": found.duplicate_share, "skipped": source.skipped}
        click.echo(json.dumps({"splits": _sizes(cache), **facts, "rows": texts}))
        return
    _print_sizes(cache)
    click.echo("skipped: " + ", ".join(f"{count:,} {kind}" for kind, count in source.skipped.items()))
    if size := cache.total(split, "bytes"):
        click.echo(f"bytes per token: {size / cache.total(split, 'tokens'):.2f}")
    click.echo(f"exact duplicates: {'' if found.is_exact else 'about '}{found.duplicate_share:.2%} of the documents")
    lengths = ["tokens in a document", *(f"{length:,}" for length in found.lengths.values())]
    print_table(["percentile", *map(str, found.lengths)], [lengths])
    for number, text in enumerate(texts):
        click.echo(printable(f"== row {number}\n{text}"))


def _decoded_rows(source: TokenizedCache, seq_len: int, count: int) -> list[str]:
    if source.num_tokens("train") >= seq_len:
        data = lm_mixture_data_config({"source": source}, {"source": 1}).open(seq_len, memory_bytes=0)
        batch = data.rows(0, min(count, source.num_tokens("train") // seq_len))
    else:
        everything = validation_set(source, seq_len, held_out=False)
        batch = everything.rows(0, min(count, everything.num_rows))
    encoder = TextEncoder(source.tokenizer)
    return [encoder.decode(row[ids >= 0]) for row, ids in zip(batch.tokens, batch.segment_ids, strict=True)]


def _sizes(cache: Cache) -> dict[str, dict[str, int]]:
    return {split: {size: cache.total(split, size) for size in ("documents", "tokens", "bytes")} for split in SPLITS}


def _print_sizes(cache: Cache) -> None:
    rows = ([split, *(f"{size:,}" for size in sizes.values())] for split, sizes in _sizes(cache).items())
    print_table(["split", "documents", "tokens", "text bytes"], rows)
