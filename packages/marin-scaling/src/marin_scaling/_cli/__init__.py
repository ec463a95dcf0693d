"""The marin-scaling command."""

import click

from marin_scaling._cli.compare import compare
from marin_scaling._cli.fit import fit
from marin_scaling._cli.mix import mix
from marin_scaling._cli.next_runs import next_
from marin_scaling._cli.tune import tune
from marin_scaling._cli.watch import watch


@click.group(commands=[fit, next_, compare, tune, mix, watch])
def main() -> None:
    """Scaling laws, forecasts, comparisons, tuned rates, mixtures and curves from a table of runs."""
