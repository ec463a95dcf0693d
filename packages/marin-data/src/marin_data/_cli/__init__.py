"""The `marin-data` command."""

import logging
import re
from concurrent.futures import BrokenExecutor
from typing import Any

import click

from marin_data._cli.caches import describe, show, tokenize_command, verify
from marin_data._cli.clean import clean_command
from marin_data._cli.corpora import fetch, learn_command
from marin_data._cli.mixtures import mixture_command, row
from marin_data._cli.terminal import printable
from marin_data._errors import DataError

# How the library's advice names a setting: "set format", "check text_key", "set add_eos=False".
_ADVICE = re.compile(r"\b([Ss]et|check|raise|give|another) (\w+)(=False|=True)?")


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
    """Puts the command's flags in the place of the settings that a message advises."""
    flags = {option.name: option for option in command.params if isinstance(option, click.Option)}

    def spell(advice: re.Match[str]) -> str:
        if (option := flags.get(advice[2])) is None:
            return advice[0]
        return f"{advice[1]} {(option.secondary_opts if advice[3] == '=False' else option.opts)[0]}"

    return _ADVICE.sub(spell, message)


@click.group(
    cls=_Commands,
    commands=[fetch, clean_command, learn_command, tokenize_command, show, describe, verify, mixture_command, row],
)
@click.version_option(package_name="marin-data")
def main() -> None:
    """Fetch and clean corpora, learn tokenizers, build token caches, and look inside caches and mixtures."""
