"""Tasks' accuracies, and their bits per byte where a column stands beside them."""

import math
import re
from collections.abc import Sequence

from marin_scaling._errors import ScalingError
from marin_scaling._records import TaskScore
from marin_scaling._table.columns import match
from marin_scaling._table.sheet import Sheet

ACCURACY = re.compile(r"(?<![a-z])acc(?:uracy)?(?![a-z])", re.IGNORECASE)


def bits_column(header: Sequence[str], accuracy_column: str) -> str | None:
    """bpb_TASK for acc_TASK, and likewise TASK/bpb for TASK/acc."""
    twin, replaced = ACCURACY.subn("bpb", accuracy_column, count=1)
    return match(header, twin) if replaced else None


def read_tasks(sheet: Sheet, patterns: str | Sequence[str]) -> tuple[list[tuple[TaskScore, ...]], list[str]]:
    """Each row's scores, with accuracies as shares."""
    columns, notes = [], []
    for task in sheet.matching(patterns):
        shares = sheet.shares(task)
        known = [share for share in shares if not math.isnan(share)]
        if 2 * sum(share > 1 for share in known) > len(known):
            shares = [share / 100 for share in shares]
            notes.append(task)
        for row, share in zip(sheet.rows, shares, strict=True):
            if share < 0 or share > 1:
                raise ScalingError(f"{row.place}: {row.cells[task]!r} in column {task!r} is not a share from 0 to 1.")
        twin = bits_column(sheet.header, task)
        bits = sheet.numbers(twin) if twin else [math.nan] * len(shares)
        columns.append([TaskScore(task, a, None if math.isnan(b) else b) for a, b in zip(shares, bits, strict=True)])
    rows = list(zip(*columns, strict=True)) or [()] * len(sheet.rows)
    return rows, [f"These accuracies are taken to be in percent: {', '.join(map(repr, notes))}."] if notes else []
