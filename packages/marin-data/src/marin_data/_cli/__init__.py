"""The `marin-data` command."""

import logging
from concurrent.futures import BrokenExecutor
from typing import Any

import click

from marin_data._cli.caches import describe, show, tokenize_command, verify
from marin_data._cli.clean import clean_command
from marin_data._cli.corpora import fetch, learn_command
from marin_data._cli.mixtures import mixture_command, row
from marin_data._cli.terminal import printable
from marin_data._errors import DataError


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(record.getMessage()), err=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        log, notes = logging.getLogger("marin_data"), _Notes()
        log.setLevel(logging.INFO)
        log.addHandler(notes)
        try:
            return super().invoke(ctx)
        except DataError as error:
            command = self.commands[ctx.invoked_subcommand or ""]
            raise click.ClickException(printable(_with_flags(str(error), command))) from error
        except BrokenExecutor as error:
            message = "A worker died, perhaps for lack of memory. Run this again, with fewer --workers, to resume."
            raise click.ClickException(message) from error
        finally:
            log.removeHandler(notes)


def _with_flags(message: str, command: click.Command) -> str:
    """The library's messages put a setting in backticks, and here its flag takes that place."""
    for option in (each for each in command.params if isinstance(each, click.Option)):
        for value, flags in [("", option.opts), ("=True", option.opts), ("=False", option.secondary_opts)]:
            if flags:
                message = message.replace(f"`{option.name}{value}`", flags[0])
    return message


@click.group(
    cls=_Commands,
    commands=[fetch, clean_command, learn_command, tokenize_command, show, describe, verify, mixture_command, row],
)
@click.version_option(package_name="marin-data")
def main() -> None:
    """Fetch and clean corpora, learn tokenizers, build token caches, and look inside caches and mixtures."""
