"""Finding and deleting what no wanted step refers to."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from marin_steps._store.lease import Leases, is_active, newest
from marin_steps._store.records import BOOKS, Store

_SIDECAR = re.compile(r"(.+-[0-9a-f]{12})\.(record\.json|partial\.json|(?:rank\d+\.)?log|lease(\d+))(\.\w+\.tmp)?")


@dataclass(frozen=True)
class Garbage:
    key: str
    size: int
    sidecars: tuple[str, ...]


def find_garbage(store: Store, wanted: set[str]) -> list[Garbage]:
    """Only folders that a runner made count, so other files under the prefix are safe. So are pins, which are tiny."""
    found = []
    for key, sidecars in sorted(_known_steps(store)):
        record = store.read(key)
        if key not in wanted and not (record and record.location) and not is_active(newest(store, key)[1]):
            size = sum(entry.size for entry in (store.files.tree(store.output(key)) or {}).values())
            found.append(Garbage(key, size, tuple(sidecars)))
    return found


def delete(store: Store, garbage: Garbage, leases: Leases) -> bool:
    """Returns False if a runner has taken the step up since it was listed."""
    if (lease := leases.acquire(garbage.key)) is None:
        return False
    # The record goes first, so that half a folder is never served. Leases go last, so that an interrupted deletion
    # is found again, and from the lowest up, so that nobody can take the step while the highest is there.
    store.files.remove(store.record_path(garbage.key))
    store.files.remove(store.partial_path(garbage.key))
    store.files.remove_tree(store.output(garbage.key))
    lease_paths = [store.sidecar(garbage.key, f"lease{number}") for number in range(1, lease.number + 1)]
    for path in [*(set(garbage.sidecars) - set(lease_paths)), *lease_paths]:
        store.files.remove(path)
    leases.release(garbage.key)
    return True


def _known_steps(store: Store) -> Iterator[tuple[str, list[str]]]:
    pending = [child for child in store.files.children(store.prefix) if not child.startswith(".")]
    while pending:
        name = pending.pop()
        if store.is_local and os.path.islink(f"{store.prefix}/{name}"):
            continue  # It may lead into another store.
        children = store.files.children(f"{store.prefix}/{name}")
        steps: dict[str, list[str]] = {}
        for sidecar in store.files.children(store.books(name)) if BOOKS in children else ():
            if match := _SIDECAR.fullmatch(sidecar):
                steps.setdefault(match[1], []).append(f"{store.books(name)}/{sidecar}")
        yield from ((f"{name}/{leaf}", sidecars) for leaf, sidecars in steps.items())
        pending += [f"{name}/{child}" for child in children if child not in steps and not child.startswith(".")]
