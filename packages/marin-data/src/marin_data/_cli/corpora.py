"""The commands that come before tokenizing: fetching a corpus, and learning a tokenizer for it."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from marin_data._build.learn import LearnTokenizerConfig, learn_tokenizer
from marin_data._cli.terminal import json_option, print_table, progress_bar, text_options
from marin_data._errors import DataError
from marin_data._hub.fetch import HubDatasetConfig, fetch_dataset
from marin_data._text.source import TextSource


@click.command(context_settings={"show_default": True})
@click.argument("name")
@click.option("--output", "output_path", required=True, help="The folder to fill, local or on s3:// or gs://.")
@click.option("--subset", help="By default, the data set's own default.")
@click.option("--split", default=HubDatasetConfig.split)
@click.option("--files", help="A glob of the files to take, in place of a subset and a split: 'data/*.parquet'.")
@click.option("--revision", help="A branch, a tag or a commit.")
@click.option("--max-bytes", type=float, help="Take only about this much of its files, such as 2e9.")
@json_option
def fetch(as_json: bool, **settings: Any) -> None:
    """Copy a split of a data set from the Hugging Face Hub. Run it again to resume."""
    with progress_bar("Fetching") as progress:
        found = fetch_dataset(HubDatasetConfig(**settings), progress=progress)
    summary = f"{found.name} at commit {found.commit}: {found.bytes:,} bytes in {len(found.files):,} files"
    click.echo(json.dumps(asdict(found)) if as_json else summary)


@click.command("learn-tokenizer", context_settings={"show_default": True})
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "--source",
    "sources",
    type=(str, str, float),
    multiple=True,
    metavar="NAME PATH WEIGHT",
    help="A weighted source, in place of the paths; repeatable.",
)
@click.option("--vocab-size", type=int, required=True, help="With the 256 bytes and the 11 markers.")
@click.option("--output", "output_path", required=True, help="The folder for the tokenizer.")
@click.option("--sample-bytes", type=float, default=LearnTokenizerConfig.sample_bytes, help="Text to learn from.")
@click.option("--seed", default=LearnTokenizerConfig.seed)
@click.option("--validation", "validation_paths", multiple=True, metavar="PATH", help="Held out, not a share.")
@text_options
@json_option
def learn_command(paths: Sequence[str], sources: Sequence[tuple[str, str, float]], as_json: bool, **rest: Any) -> None:
    """Learn a byte-level BPE from the training documents of files, folders or globs."""
    if bool(paths) == bool(sources):
        raise DataError("Give either paths, or --source NAME PATH WEIGHT for each source.")
    settings = {name: rest.pop(name) for name in ("vocab_size", "output_path", "sample_bytes", "seed")}
    texts = {name: TextSource([path], **rest) for name, path, _ in sources} or {"text": TextSource(paths, **rest)}
    if len(texts) < len(sources):
        raise DataError("Two sources have one name. Rename one.")
    weights = {name: weight for name, _, weight in sources} or {"text": 1.0}
    learnt = learn_tokenizer(LearnTokenizerConfig(texts, weights, **settings))
    if as_json:
        click.echo(json.dumps(asdict(learnt)))
    else:
        print_table(["source", "bytes per token"], ([name, f"{n:.2f}"] for name, n in learnt.bytes_per_token.items()))
