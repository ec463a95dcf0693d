"""What the commands share: options, tables and progress."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, get_args

import click

from marin_data._build.tokenize import TokenizeConfig
from marin_data._text.records import Format

Command = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _unescaped(context: click.Context, option: click.Parameter, value: str | None) -> Any:
    return value and value.replace("\\n", "\n").replace("\\t", "\t")


text_options = options(
    click.option("--text-key", default=TokenizeConfig.text_key, help="The key or column with the text: page.text."),
    click.option("--template", callback=_unescaped, help=r"Joins several fields: '{title}\n\n{text}'."),
    click.option("--separator", callback=_unescaped, help="What stands between documents: '<|endoftext|>'."),
    click.option("--validation-share", default=TokenizeConfig.validation_share, help="The share that is held out."),
    click.option("--format", type=click.Choice(get_args(Format)), help="Read every file as this, whatever its suffix."),
    click.option("--skip-bad-records", is_flag=True, help="Count and leave out records that cannot be read."),
)


def worker_pool(workers: int) -> AbstractContextManager[Executor | None]:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) if workers > 1 else nullcontext()


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=1)
        yield lambda done: bar.update(task, completed=done)


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        numbers = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        click.echo("  ".join([name.ljust(widths[0]), *numbers]))


def printable(text: str) -> str:
    """Web text holds control characters, and a terminal would obey them."""
    return "".join(c if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else f"\\x{ord(c):02x}" for c in text)
