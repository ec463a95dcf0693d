"""The marin-scaling command."""

import click

from marin_scaling._cli.fit import fit


@click.group(commands=[fit])
def main() -> None:
    """Scaling laws, forecasts, comparisons, tuned rates and mixtures from a table of runs."""
