"""Keeping the records of served steps in good order."""

import contextlib
import dataclasses
from typing import Any

from marin_steps._planning.node import Node
from marin_steps._planning.staleness import upstream_of
from marin_steps._store.formats import Record
from marin_steps._store.lease import Leases


def keep_up(node: Node, leases: Leases) -> None:
    """Restores a record's two copies, and notes what the last check has learnt. The step's inputs come first."""
    if node.record is None or node.must_build:
        return
    changes = _restamped(node, node.record) | _traced(node, node.record) | _with_todays_code(node, node.record)
    if not node.found.is_current or any(value != getattr(node.record, name) for name, value in changes.items()):
        rewrite(node, dataclasses.replace(node.record, **changes), leases)


def rewrite(node: Node, record: Record, leases: Leases) -> None:
    """Unless another runner is at the step, or the store is read-only."""
    with contextlib.suppress(OSError):
        if leases.acquire(node.key) and node.store.read(node.key) == node.record:
            node.store.replace(record)
    leases.release(node.key)
    node.record, node.found.is_current = record, True


def _restamped(node: Node, record: Record) -> dict[str, Any]:
    """Touched or copied files that proved the same need not be read at the next check."""
    if not (stamps := node.difference.restamped) or not node.is_intact:
        return {}
    manifests = {"files": record.files, "pinned_later": record.pinned_later}
    return {field: {name: stamps.get(name, old) for name, old in files.items()} for field, files in manifests.items()}


def _with_todays_code(node: Node, record: Record) -> dict[str, Any]:
    """The values that the record lacks, and the code that a migration has accepted, are compared from now on."""
    if node.code_changes():
        return {}
    known = record.code if record.accepted_packages is None else {}
    return {"code": known | node.code.parts, "accepted_packages": None}


def _traced(node: Node, record: Record) -> dict[str, Any]:
    """While its inputs are as it read them, what has been accepted or rebuilt further up holds for it too."""
    read = node.inputs_read()
    if not all(each.is_settled and each.holds(record.inputs[each.key]) for each in read):
        return {}
    inputs = record.inputs | {each.key: each.digest for each in read}
    return {"inputs": inputs, "upstream": record.upstream | upstream_of(read)}
