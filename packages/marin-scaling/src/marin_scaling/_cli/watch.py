"""marin-scaling watch: whether a run is on track, and where it will end."""

import math
from dataclasses import asdict
from pathlib import Path

import click

from marin_scaling._cli import options, output
from marin_scaling._curves.history import follow_history


@click.command()
@click.argument("history", type=click.Path(path_type=Path))
@click.option("--run", "name", required=True, metavar="NAME", help="The run to judge. The others are finished.")
@click.option("--tokens", required=True, metavar="TOTAL", callback=options.count, help="Its length, such as 2T.")
@options.metric
@options.column
@options.where
@options.as_json
def watch(
    history: Path,
    name: str,
    tokens: float,
    metric: str | None,
    column: dict[str, str],
    where: dict[str, str],
    as_json: bool,
) -> None:
    """Lay a run over the curve that the others forecast. HISTORY has a row for each evaluation."""
    with output.one_message():
        course, notes = follow_history(history, name, tokens, metric, column, where)
    if as_json:
        whole = asdict(course)
        for point in whole["curve"]:
            point["observed"] = point["observed"] if math.isfinite(point["observed"] or 0) else None
        output.echo_json(whole | {"warnings": notes})
        return
    verdict = f"{name} is on track." if course.on_track else f"{name} has left its band."
    if final := course.final:
        verdict += f" It will end at {final.loss:.4f} (95% interval: {final.low:.4f} to {final.high:.4f})."
    rows = [
        {
            "Share": f"{point.share:.0%}",
            "Forecast": f"{point.loss:.4f}",
            "Band": f"{point.low:.4f} to {point.high:.4f}",
            "Observed": "" if point.observed is None else f"{point.observed:.4f}",
        }
        for point in course.curve
    ]
    output.echo_text([output.paragraph(verdict), output.aligned(rows), output.warnings(notes)])
