"""The command that cleans a corpus."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

from marin_data._clean.config import CleanConfig, Cleaned
from marin_data._clean.run import clean
from marin_data._cli.terminal import json_option, print_table, printable, progress_bar, text_options, worker_pool
from marin_data._errors import DataError
from marin_data._text.formats import read_records
from marin_data._text.source import TextSource, find_inputs

_LONG_FIELD = 50
_LONG_LINE = 80  # A shorter line may be part of a wrapped paragraph.
_REASONS = {
    "exact": "exact copies",
    "near": "near copies",
    "filter": "refused by the filter",
    "against": "overlapping --against",
}


class _TakesManyAgainst(click.Command):
    """click gives an option one value, and a shell expands `--against tasks/*` to several."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt_out, option = list[str](), ""
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option == "--against" and spelt_out[-1] != option:
                spelt_out.append(option)
            spelt_out.append(word)
        return super().parse_args(ctx, spelt_out)


@click.command(
    "clean", cls=_TakesManyAgainst, context_settings={"show_default": True, "default_map": {"validation_share": 0}}
)
@click.argument("train_paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--output", required=True, help="The folder to write, local or on s3:// or gs://.")
@click.option("--dedup", type=click.Choice(["exact", "near"]), help="Drop copies. With no other rule, it is near.")
@click.option("--filter", "keep", metavar="FILE.py:NAME", help="Drop a document if NAME(text) is False.")
@click.option("--against", multiple=True, metavar="PATH...", help="Drop documents that overlap these texts or items.")
@text_options
@click.option("--shard-bytes", default=CleanConfig.shard_bytes, help="Input in a shard.")
@click.option("--workers", default=1, type=click.IntRange(1), help="Processes that work on shards.")
@json_option
def clean_command(
    output: str,
    dedup: Any,
    keep: str | None,
    against: list[str],
    shard_bytes: int,
    workers: int,
    as_json: bool,
    **text: Any,
) -> None:
    """Drop copies, junk and benchmark text from files, folders or globs. Run it again to resume."""
    source = TextSource(**text)
    config = CleanConfig(
        source,
        output,
        dedup=dedup if dedup or keep or against else "near",
        keep=keep,
        against={path: _texts_at(path, source.text_key) for path in against},
        shard_bytes=shard_bytes,
    )
    with worker_pool(workers) as executor, progress_bar("Cleaning") as progress:
        result = clean(config, executor, progress)
    if as_json:
        click.echo(json.dumps(asdict(result)))
    else:
        _print(result)


def _texts_at(path: str, text_key: str) -> list[str]:
    files = find_inputs(TextSource([], validation_paths=[path])).validation
    records = (record.value for file in files for record in read_records(file.location))
    texts = [text for record in records for text in _texts_in(record, text_key)]
    if not any(texts):
        raise DataError(f"There is no text in {path} to clean against.")
    return texts


def _texts_in(record: object, text_key: str) -> list[str]:
    """A task's items may have any fields, or be the lines of a text file, so the long parts count by themselves too."""
    if isinstance(record, str):
        return [*(line for line in record.splitlines() if len(line) >= _LONG_LINE), record]
    strings = list(_strings(record.get(text_key, record) if isinstance(record, dict) else record))
    return [*(string for string in strings if len(string) >= _LONG_FIELD), " ".join(strings)]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)


def _print(result: Cleaned) -> None:
    counts = {"read": result.documents, "kept": result.kept} | {_REASONS[why]: n for why, n in result.dropped.items()}
    counts |= {f"{kind} records, skipped": count for kind, count in result.skipped.items() if count}
    print_table(["", "documents"], ([label, f"{count:,}"] for label, count in counts.items()))
    for sample in result.samples:
        for label, shown in [(f"\nDropped ({sample.reason})", sample.document), ("Kept in its place", sample.copy_of)]:
            if shown:
                click.echo(printable(f"{label}: {shown.file}:{shown.line}\n  {shown.text}"))
