"""Runs by label, from records or from a table."""

import math

from marin_scaling._errors import ScalingError
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.reader import Runs, as_records


def by_label(records: Runs) -> dict[str, list[IsoFlopRecord]]:
    """Labels and runs in one canonical order, so that no result depends on the order of a table's rows."""

    def order(record: IsoFlopRecord) -> tuple[object, ...]:
        numbers = (record.flops, record.params, record.tokens, record.metric, record.budget or 0.0)
        sortable = (math.inf if math.isnan(number) else number for number in numbers)
        return (
            record.label,
            *sortable,
            record.name or "",
            str(record.seed),
            record.unique_tokens or 0.0,
            repr(record.tasks),
        )

    labels: dict[str, list[IsoFlopRecord]] = {}
    for record in sorted(as_records(records), key=order):
        labels.setdefault(record.label, []).append(record)
    return labels


def by_label_as_given(records: Runs) -> dict[str, list[IsoFlopRecord]]:
    """As `by_label`, but with the labels in the order that they first appear."""
    runs = as_records(records)
    labels = by_label(runs)
    return {run.label: labels[run.label] for run in runs}


def only_label(records: Runs) -> list[IsoFlopRecord]:
    """The runs in canonical order, where they are of one label."""
    labels = by_label(records)
    if not labels:
        raise ScalingError("There are no runs to fit.")
    if len(labels) > 1:
        raise ScalingError(
            f"The runs have {len(labels)} labels ({', '.join(map(repr, labels))}), and each label has its own law. "
            "Pass the runs of one label."
        )
    return next(iter(labels.values()))
