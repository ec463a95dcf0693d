"""marin-scaling next: the runs of a climbing sweep, for people with their own trainer."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from marin_scaling._cli import options, output
from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._forecast.budgets import forecast_loss
from marin_scaling._forecast.optimal import Forecast
from marin_scaling._labels import by_label
from marin_scaling._planning.climb import next_runs
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.reader import RunTable, read_run_table
from marin_scaling._text import scientific

_FILE = click.Path(path_type=Path)


@dataclass(frozen=True)
class _Round:
    runs: list[IsoFlopRecord]
    spent_flops: float
    forecast: Forecast | None
    warnings: list[str]


def _share(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    share = options.share(text)
    if not 0 < share < 0.5:
        raise click.BadParameter(f"{text!r} is not a share of the loss. Write 0.02 or 2% for ±2%.")
    return share


@click.command("next")
@click.argument("choices", metavar="OPTIONS", type=_FILE)
@click.option("--target", metavar="FLOPS", callback=options.count, required=True, help="The budget to forecast.")
@click.option("--finished", metavar="RUNS", type=_FILE, help="The runs so far, with their losses.")
@click.option("--interval", metavar="SHARE", callback=_share, help="Stop at this 95% interval, such as 2%.")
@click.option("--max-flops", metavar="FLOPS", callback=options.count, help="The most that all the runs may cost.")
@click.option("--min-runs", metavar="N", type=click.IntRange(1), default=1, help="Runs in a round, to fill workers.")
@options.metric
@options.column
@options.where
@options.as_json
def next_(
    choices: Path,
    target: float,
    finished: Path | None,
    interval: float | None,
    max_flops: float | None,
    min_runs: int,
    metric: str | None,
    column: dict[str, str],
    where: dict[str, str],
    as_json: bool,
) -> None:
    """Choose the runs to train next from OPTIONS, a table of sizes and tokens at several budgets.

    Train them, add them to RUNS, and ask again until there are none. --metric and --where apply to RUNS.
    """
    with output.one_message():
        of_sizes = {field: name for field, name in column.items() if field not in ("metric", "loss")}
        table = read_run_table(choices, columns=of_sizes, needs_metric=False)
        done = read_run_table(finished, metric, column, where, may_be_empty=True) if finished else None
        notes = list(dict.fromkeys([*table.notes, *(done.notes if done else ())]))
        rounds = {
            label: _choose(own, offered, target, interval, max_flops, min_runs)
            for label, (own, offered) in _by_label(done, table).items()
        }
    cells = {run: row.cells for run, row in zip(table.runs, table.sheet.rows, strict=True)}
    if as_json:
        output.echo_json({label: _as_json(round_, cells, notes) for label, round_ in rounds.items()})
        return
    blocks = [output.warnings(notes)]
    for label, round_ in rounds.items():
        blocks += [f"{output.heading(label)}\n{output.paragraph(_status(round_, interval))}"]
        blocks += [output.aligned([cells[run] for run in round_.runs]), output.warnings(round_.warnings)]
    output.echo_text(blocks)


def _by_label(done: RunTable | None, table: RunTable) -> dict[str, tuple[list[IsoFlopRecord], list[IsoFlopRecord]]]:
    """Each label's finished runs and options. Options without labels are on offer to every label."""
    finished, offered = by_label(done.runs if done else ()), by_label(table.runs)
    if finished and ("label" not in table.columns or len(finished) == len(offered) == 1):
        return {label: (runs, table.runs) for label, runs in finished.items()}
    if strays := finished.keys() - offered.keys():
        raise ScalingError(f"The finished runs have the label {min(strays)!r}, which none of the options has.")
    return {label: (finished.get(label, []), runs) for label, runs in offered.items()}


def _choose(
    finished: Sequence[IsoFlopRecord],
    offered: Sequence[IsoFlopRecord],
    target: float,
    interval: float | None,
    max_flops: float | None,
    min_runs: int,
) -> _Round:
    with warnings.catch_warnings(record=True, category=ScalingWarning, action="always") as caught:
        runs = next_runs(finished, offered, target, interval=interval, max_flops=max_flops, min_runs=min_runs)
    forecast = None
    with contextlib.suppress(ScalingError):
        (forecast,) = forecast_loss(finished, target)
    spent = sum(run.flops for run in finished if run.flops > 0)
    return _Round(runs, spent, forecast, [str(warning.message) for warning in caught])


def _status(round_: _Round, interval: float | None) -> str:
    text = f"So far {scientific(round_.spent_flops)} FLOPs are spent."
    if forecast := round_.forecast:
        text += f" The forecast at {scientific(forecast.flops)} is {forecast.loss:#.4g}, between {forecast.low:#.4g} "
        text += f"and {forecast.high:#.4g} at 95%."
    if round_.runs:
        return f"{text} Train these next, for {scientific(sum(run.flops for run in round_.runs))} FLOPs:"
    if forecast is None:
        return f"{text} There is no run to add, and no forecast. `marin-scaling fit` says why."
    if interval and forecast.high / forecast.loss - 1 > interval:
        return f"{text} That is wider than was asked, and no option within the limit would narrow it."
    return f"{text} The sweep is done."


def _as_json(round_: _Round, cells: dict[IsoFlopRecord, dict[str, str]], notes: list[str]) -> dict[str, object]:
    fields = ("params", "tokens", "flops", "budget", "name")
    return {
        "runs": [{**{field: getattr(run, field) for field in fields}, "row": cells[run]} for run in round_.runs],
        "spent_flops": round_.spent_flops,
        "forecast": asdict(round_.forecast) if round_.forecast else None,
        "warnings": [*notes, *round_.warnings],
    }
