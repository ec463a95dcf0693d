"""The rows that a run read at one step."""

from collections.abc import Iterator
from typing import Any

from experiments.errors import LadderError
from experiments.runs import Lab, Trial
from experiments.runs.results import source_name


def rows_at(lab: Lab, trial: Trial, step: int) -> list[dict[str, Any]]:
    run = trial.run
    if not 0 <= step < run.steps:
        raise LadderError(f"--step: {run.label}/{run.name} has the steps from 0 to {run.steps - 1}.")
    with lab.working():
        data = lab.open_data(trial)
    recorded = lab.result(trial.training).rows_identity if lab.is_finished(trial.training) else None
    if recorded and recorded != data.identity(run.batch_size * run.steps):
        raise LadderError(f"The tokens in the store are no longer those that {run.label}/{run.name} read.")
    return [
        {
            "source": source_name(segments[0].source),
            "segments": [{"file": each.file, "line": each.line, "text": each.text} for each in segments],
        }
        for segments in map(data.trace, range(step * run.batch_size, (step + 1) * run.batch_size))
    ]


def rows_text(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Control characters are spelt out, so that no text can act on the terminal."""
    for number, row in enumerate(rows):
        for segment in row["segments"]:
            text = f"== row {number}, {row['source']}: {segment['file']}, line {segment['line']}\n{segment['text']}"
            yield "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)
