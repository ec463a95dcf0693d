"""The marin-scaling command."""

import click

from marin_scaling._cli.compare import compare
from marin_scaling._cli.fit import fit


@click.group(commands=[fit, compare])
def main() -> None:
    """Scaling laws, forecasts, comparisons, tuned rates and mixtures from a table of runs."""
