"""Forecasts of curves on OLMo's ladder: python curves.py FOLDER_OF_RUN_TABLES"""

import csv
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from marin_scaling import IsoFlopRecord, RunCurve, forecast_curve, forecast_models

RISES_AT = [share / 100 for share in range(10, 91, 2)]


class Outcome(NamedTuple):
    error: float
    """Of the end, as forecast from a quarter of the way."""
    half_width: float
    is_covered: bool
    is_ever_flagged: bool
    missed_rises: list[float]
    """The shares at which a lasting rise of 2% is not flagged a tenth of the run later."""


def read_curves(tables: Path) -> dict[str, RunCurve]:
    rows = defaultdict(list)
    with open(tables / "olmo_ladder.csv", newline="") as file:
        for row in csv.DictReader(file):
            rows[row["run"]].append([float(row[key]) for key in ("params", "tokens", "loss")])
    return {name: RunCurve(*own[-1], [(at / own[-1][1], loss) for _, at, loss in own]) for name, own in rows.items()}


def judge(finished: list[RunCurve], run: RunCurve) -> Outcome:
    records = [IsoFlopRecord(r.tokens, r.result, 6 * r.params * r.tokens, r.params, "runs") for r in finished]
    band = forecast_curve(finished, forecast_models(records, [run[:2]])[0])

    def course(until: float, rise: float = 2):
        return band.follow((at, loss * (1.02 if at >= rise else 1)) for at, loss in run.points if at <= until)

    final = course(0.25).final
    return Outcome(
        final.loss / run.result - 1,
        final.high / final.loss - 1,
        final.low <= run.result <= final.high,
        not all(course(share).on_track for share, _ in run.points),
        [share for share in RISES_AT if course(share + 0.1, share).on_track],
    )


def outcomes(tables: Path, fitted: list[str], size: str) -> list[Outcome]:
    curves, lengths = read_curves(tables), ("1xC", "2xC", "5xC", "10xC")
    finished = [curves[f"{each}-{length}"] for each in fitted for length in lengths]
    return [judge(finished, curves[f"{size}-{length}"]) for length in lengths]


if __name__ == "__main__":
    sizes = ["190M", "370M", "760M", "1B", "3B"]
    for count in 2, 3, 4:
        print(
            f"{sizes[count]}, from {', '.join(sizes[:count])}:",
            *outcomes(Path(sys.argv[1]), sizes[:count], sizes[count]),
            sep="\n  ",
        )
