"""Keeping the records of served steps in good order."""

import contextlib
import dataclasses

from marin_steps._planning.node import Node
from marin_steps._planning.staleness import upstream_of
from marin_steps._store.formats import Record
from marin_steps._store.lease import Leases


def keep_up(node: Node, leases: Leases) -> None:
    """Restores a record's two copies, and notes what the last check has learnt. The step's inputs come first."""
    if node.record is None or node.must_build:
        return
    record = _brought_up_to_date(node, node.record)
    if record != node.record or not node.found.is_current:
        rewrite(node, record, leases)


def rewrite(node: Node, record: Record, leases: Leases) -> None:
    """Unless another runner is at the step, or the store is read-only."""
    with contextlib.suppress(OSError):
        if leases.acquire(node.key) and node.store.read(node.key) == node.record:
            node.store.replace(record)
    leases.release(node.key)
    node.record, node.found.is_current = record, True


def _brought_up_to_date(node: Node, record: Record) -> Record:
    # Touched or copied files that proved the same need not be read at the next check.
    stamps = node.difference.restamped if node.is_intact else {}
    files = {name: stamps.get(name, entry) for name, entry in record.files.items()}
    later = {name: stamps.get(name, entry) for name, entry in record.pinned_later.items()}
    inputs, upstream, read = record.inputs, record.upstream, node.inputs_read()
    if all(each.is_settled and each.holds(inputs[each.key]) for each in read):
        inputs = inputs | {each.key: each.digest for each in read}
        upstream = upstream | upstream_of(read)
    return dataclasses.replace(record, files=files, pinned_later=later, inputs=inputs, upstream=upstream)
