"""`runs.csv`: a row for each run, under the names that marin-scaling's commands read."""

import csv
import math
from collections.abc import Iterable, Sequence
from typing import Any

from experiments.files import open_file
from experiments.runs import Measured

Row = dict[str, Any]


def run_rows(measured: Iterable[Measured], mixtures: dict[str, str], metric: str) -> list[Row]:
    """`mixtures` names the mixture of each variant. A run that had several roles is listed in its first."""
    rows: dict[tuple[str, str], Row] = {}
    for each in measured:
        key = each.run.label, each.trial.training.fingerprint()
        if key not in rows or (rows[key]["role"], each.run.role) == ("tuning", "sweep"):
            rows[key] = _row(each, mixtures.get(each.run.label, ""), metric)
    return list(rows.values())


def write_run_table(rows: Sequence[Row], location: str) -> None:
    """Names begin with a letter or a digit, so no cell can be a spreadsheet's formula."""
    columns = dict.fromkeys(column for row in rows for column in row)
    no_weights = {column: 0 for column in columns if column.startswith("w_")}
    with open_file(location, "wt") as file:
        writer = csv.DictWriter(file, [*(c for c in columns if c != "fingerprint"), "fingerprint"])
        writer.writeheader()
        writer.writerows(no_weights | row for row in rows)


def _row(measured: Measured, mixture: str, metric: str) -> Row:
    run, scores = measured.run, measured.scores
    row = {
        "label": run.label,
        "name": run.name,
        "role": run.role,
        "mixture": mixture,
        "budget": run.budget,
        "flops": run.flops,
        "params": run.params,
        "total_params": run.total_params,
        "tokens": run.tokens,
        "width": run.width,
        "layers": run.model.num_layers,
        "batch_tokens": run.batch_size * run.seq_len,
        "lr": run.learning_rate,
        "adam_lr": getattr(run.optimizer, "adam_lr", None),
        "seed": run.seed,
        "unique_tokens": measured.result.unique_tokens,
        metric: getattr(scores, metric),
        **{f"{name}/{metric}": getattr(score, metric) for name, score in sorted(scores.sources.items())},
        **{f"w_{name}": share for name, share in sorted(run.data.shares.items())},
        **{f"acc_{name}": score.accuracy for name, score in sorted(measured.tasks.items())},
        **{f"bpb_{name}": score.bits_per_byte for name, score in sorted(measured.tasks.items())},
        "fingerprint": measured.trial.training.fingerprint(),
    }
    return {key: None if isinstance(value, float) and math.isnan(value) else value for key, value in row.items()}
