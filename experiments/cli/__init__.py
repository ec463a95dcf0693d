"""The `delphi` command."""

import atexit
import gc
import sys
from typing import Any

import click
from marin_data import DataError
from marin_scaling import ScalingError
from marin_sft import ChatError
from marin_steps import StaleError, StepError, without_secrets

from experiments.cli.eval import evaluate
from experiments.cli.ladder import cancel, check, export, init, plan, run
from experiments.cli.migrate import migrate
from experiments.cli.sft import chat, sft
from experiments.cli.watch import lock, rows, status, verify
from experiments.errors import LadderError
from experiments.runs.staleness import stale_notes


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order in which they are used, and not by the alphabet."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        # Checking a store parses much source, and the collector would keep walking its trees, even at exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except StaleError as error:
            raise click.ClickException("\n".join(stale_notes(error.entries))) from error
        except (LadderError, ChatError, DataError, ScalingError, StepError) as error:
            raise click.ClickException(without_secrets(str(error))) from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Finished steps are kept, and the same command goes on from there.", err=True)
            sys.exit(130)


@click.group(
    cls=_Commands,
    commands=[init, plan, check, run, status, rows, cancel, lock, verify, export, evaluate, sft, chat, migrate],
)
def main() -> None:
    """Reproducible scaling ladders: from text and a budget to a checked forecast, and on to a chat model."""
