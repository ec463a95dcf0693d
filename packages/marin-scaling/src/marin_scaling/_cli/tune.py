"""marin-scaling tune: the best learning rate and batch for a model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path

import click

from marin_scaling._cli import options, output
from marin_scaling._errors import ScalingError
from marin_scaling._tuning.grid import TuningRun, grid_edges
from marin_scaling._tuning.law import Tuned, TuningLaw, TuningPrior, fit_tuning
from marin_scaling._tuning.table import read_tuning_table


@click.command()
@options.runs
@click.option(
    "--model", metavar="PARAMS:TOKENS", multiple=True, callback=options.sizes, help="A model to tune. Repeatable."
)
@click.option(
    "--prior", metavar="NAME=NUMBER", multiple=True, callback=options.pairs, help="Such as rate_params=0. Repeatable."
)
@options.metric
@options.column
@options.where
@options.as_json
def tune(
    runs: Path,
    model: list[tuple[float, ...]],
    prior: dict[str, str],
    metric: str | None,
    column: dict[str, str],
    where: dict[str, str],
    as_json: bool,
) -> None:
    """Fit the best learning rate and batch to RUNS, which has the columns lr and batch_tokens too."""
    with output.one_message():
        labels, notes = read_tuning_table(runs, metric, column, where)
        laws = _fit_each(labels, _prior(prior))
        tuned = {
            label: [law.predict(*size) for size in model] if isinstance(law, TuningLaw) else []
            for label, law in laws.items()
        }
    if as_json:
        output.echo_json({label: _as_json(law, tuned[label], labels[label], notes) for label, law in laws.items()})
    else:
        blocks = [block for label, law in laws.items() for block in _blocks(label, law, tuned[label])]
        output.echo_text([output.warnings(notes), *blocks])


def _prior(given: Mapping[str, str]) -> TuningPrior:
    names = [field.name for field in fields(TuningPrior)]
    if unknown := given.keys() - names:
        raise ScalingError(f"--prior has no {min(unknown)!r}. Choose from {', '.join(names)}.")
    return TuningPrior(**{name: options.number(text) for name, text in given.items()})


def _fit_each(labels: Mapping[str, list[TuningRun]], prior: TuningPrior) -> dict[str, TuningLaw | str]:
    """A label that cannot be tuned has the reason in place of a law. If none can, that is an error."""
    laws: dict[str, TuningLaw | str] = {}
    for label, runs in sorted(labels.items()):
        try:
            laws[label] = fit_tuning(runs, prior)
        except ScalingError as error:
            laws[label] = str(error)
    if all(isinstance(law, str) for law in laws.values()):
        raise ScalingError(" ".join(dict.fromkeys(map(str, laws.values()))))
    return laws


def _as_json(law: TuningLaw | str, tuned: list[Tuned], runs: list[TuningRun], notes: list[str]) -> dict[str, object]:
    methods = {} if isinstance(law, str) else {"narrow bowl": {"weight": 1.0, "backtest_excess": law.backtest_excess}}
    return {
        "models": [asdict(one) for one in tuned],
        "exponents": None if isinstance(law, str) else law.exponents,
        "methods": methods,
        "edges": [asdict(edge) for edge in grid_edges(runs)],
        "warnings": [*notes, *([law] if isinstance(law, str) else law.warnings)],
    }


def _blocks(label: str, law: TuningLaw | str, tuned: Sequence[Tuned]) -> list[str]:
    if isinstance(law, str):
        return [output.heading(label), output.warnings([law])]
    table = output.aligned([one.cells() for one in tuned]) or "Give --model PARAMS:TOKENS for a model's own values."
    return [f"{output.heading(label)}\n{output.paragraph(law.summary)}", table, output.warnings(law.warnings)]
