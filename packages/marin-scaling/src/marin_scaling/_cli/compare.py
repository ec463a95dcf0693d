"""marin-scaling compare: each variant against a baseline."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from marin_scaling._cli import options, output
from marin_scaling._table.reader import read_run_table
from marin_scaling._variants.compare import compare_variants


@click.command(cls=options.TakesBudgets)
@options.runs
@click.option("--baseline", metavar="LABEL", help="What the others are compared with. By default, the first row's.")
@options.metric
@options.predict
@options.column
@options.where
@options.as_json
def compare(
    runs: Path,
    baseline: str | None,
    metric: str | None,
    predict: Sequence[float],
    column: dict[str, str],
    where: dict[str, str],
    as_json: bool,
) -> None:
    """Say whether each label of RUNS beats the baseline, and by how much compute."""
    with output.one_message():
        table = read_run_table(runs, metric, column, where)
        variants = compare_variants(table.runs, table.runs[0].label if baseline is None else baseline, predict)
    if as_json:
        output.echo_json(
            {label: asdict(one) | {"warnings": [*table.notes, *one.warnings]} for label, one in variants.items()}
        )
        return
    blocks = [output.warnings(table.notes)]
    for one in variants.values():
        blocks += [output.paragraph(one.summary), output.aligned(one.rows), output.warnings(one.warnings)]
    output.echo_text(blocks)
