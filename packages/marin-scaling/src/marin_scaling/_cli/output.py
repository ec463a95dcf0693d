"""What commands print."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

import click

from marin_scaling._errors import ScalingError
from marin_scaling._text import printable


@contextlib.contextmanager
def one_message() -> Iterator[None]:
    """A user's mistake ends the command with no traceback."""
    try:
        yield
    except (ScalingError, ModuleNotFoundError, OSError) as error:
        raise click.ClickException(printable(str(error))) from None


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def echo_text(blocks: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo("\n\n".join(filter(None, blocks)).encode(encoding, "backslashreplace").decode(encoding))


def heading(text: str) -> str:
    return click.style(printable(text), bold=True)


def paragraph(text: str) -> str:
    return click.wrap_text(printable(text), 100)


def warnings(notes: Sequence[str]) -> str:
    texts = (f"Warning: {printable(note)}" for note in notes)
    return "\n".join(click.wrap_text(text, 100, subsequent_indent="  ") for text in texts)


def aligned(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(map(printable, line)) for line in (rows[0], *(row.values() for row in rows))] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
