"""Pinning outside data, and what to do when it has changed."""

import contextlib
import dataclasses

from marin_steps._errors import StepError, describe, is_storage_error
from marin_steps._files import is_local
from marin_steps._planning.node import Node, now
from marin_steps._store.formats import Record
from marin_steps._store.manifest import Difference, pin
from marin_steps._store.records import Store


def has_changed(node: Node) -> bool:
    return node.is_adopted and not node.difference.absent and bool(node.faults(node.difference))


def refusal(node: Node) -> str:
    remedy = (
        "Restore it, or give it a new version, under which all is built anew. Or keep the version: delete "
        f"{node.store.record_path(node.key)} to pin it anew, and what was built from it becomes stale."
    )
    return (
        "\n  ".join([f"{node.step} has changed since it was adopted:", *node.faults(node.difference)]) + f"\n{remedy}"
    )


def only_failed_on(store: Store, keys: set[str]) -> set[str]:
    """Those of the adopted keys that some step failed on, and that nothing else in the store has read."""
    failed: set[str] = set()
    read: set[str] = set()
    for key, _ in store.walk() if keys else ():
        if record := store.read(key):
            read |= {*record.inputs, *record.upstream}
        elif partial := store.find_partial(key).value:
            (failed if partial.failed else read).update(partial.inputs)
    return keys & failed - read


def look_for(node: Node) -> Difference:
    """Whether data that has no record is there."""
    try:
        return Difference(absent=not node.listing())
    except Exception as error:
        if is_local(node.path) or not is_storage_error(error):
            raise
        return Difference(absent=True, unreachable=describe(error))


def lacks_pins(node: Node) -> bool:
    """Whether it is there, and its record does not yet cover all that it selects."""
    if not node.is_adopted or node.difference.absent:
        return False
    return node.record is None or not set(node.step._selection.patterns) <= set(node.record.patterns)


def pinned(node: Node) -> Record:
    """Its record, with all that it selects as that is now."""
    step, patterns = node.step, list(node.step._selection.patterns)
    if record := node.record:
        # The digest stays, since finished steps have read it.
        later = record.pinned_later | pin(node.files, node.path, node.difference.added)
        return dataclasses.replace(record, patterns=sorted({*record.patterns, *patterns}), pinned_later=later)
    if not (manifest := pin(node.files, node.path, node.listing())):
        raise StepError(f"{step} adopts {node.path}, which was removed just now.")
    identity = step.name, step.version, step.fingerprint(), step._request.config
    return Record(*identity, manifest, list(step.volatile), now(), location=node.path, patterns=patterns)


def save_pins(node: Node) -> None:
    """Stores the record that `node` holds, unless another runner has just pinned the data."""
    record = node.record
    assert record is not None
    store = node.store
    if not node.must_build:
        with contextlib.suppress(OSError):  # A store may be read-only.
            store.replace(record)
        return
    store.files.make_folder(store.books(node.step.name))
    if not store.create(record) and store.read(node.key) in (None, node.found.value):
        store.replace(record)
    damaged = node.found.damaged
    node.inspect()
    node.found.damaged = damaged
    if has_changed(node):
        raise StepError(refusal(node))
