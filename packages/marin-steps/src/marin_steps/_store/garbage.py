"""Finding and deleting what no wanted step refers to."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from marin_steps._errors import first_few
from marin_steps._store.claims import claims
from marin_steps._store.formats import Record, unpack
from marin_steps._store.lease import Leases, is_active, newest
from marin_steps._store.manifest import compare
from marin_steps._store.output import Output, disposable
from marin_steps._store.patterns import Selection
from marin_steps._store.records import Found, Store

_BOOKKEEPING = re.compile(
    r"((record|partial|ticket)\.(json|spare)|(rank\d+\.)?log|lease\d+|job-\w+\.(work|cancelled|rank\d+\.json))"
    r"(\.\w+\.tmp)?"
)
_USERS_FILES = re.compile(r"aside\d+|kept")


@dataclass(frozen=True)
class Garbage:
    """What lies under a key that no wanted step has. With `left_because`, it is not deleted."""

    key: str
    size: int
    left_because: str | None = None


@dataclass(frozen=True)
class Wanted:
    keys: set[str]
    owners: Collection[str]  # Who want nothing else.
    may_delete_unclaimed: bool


def collect(store: Store, wanted: Wanted, leases: Leases | None) -> Iterator[Garbage]:
    """Lists what is unused, and with `leases` deletes it. Only what a runner made counts. Pins are tiny, and stay."""
    steps = dict(sorted(store.walk()))
    nested = tuple(f"{root}/" for key in steps if (root := _store_around(store, key)))
    users: dict[str, set[str]] = {}
    for owner, keys in claims(store).items():
        for key in keys:
            users.setdefault(key, set()).add(owner)
    yield from (Garbage(root, 0, "it is another store") for root in dict.fromkeys(nested))
    for key, suffixes in steps.items():
        if key.startswith(nested):
            continue
        for suffix in sorted(filter(_USERS_FILES.fullmatch, suffixes)):
            path = store.sidecar(key, suffix)
            yield Garbage(path.removeprefix(f"{store.prefix}/"), _size(store, path), "it was set aside for you")
        found, books = store.find(key), list(filter(_BOOKKEEPING.fullmatch, suffixes))
        record = found.value
        if key in wanted.keys or not books or (record and record.location) or is_active(newest(store, key)[1]):
            continue
        if why := _reason_to_leave(found, users.get(key, set()), wanted):
            yield Garbage(key, _size(store, store.output(key)), why)
        else:
            yield from _collect_one(store, key, books, leases)


def _collect_one(store: Store, key: str, books: list[str], leases: Leases | None) -> Iterator[Garbage]:
    last_sign_of_life = _end_of_last_lease(store, key)
    lease = leases.acquire(key) if leases else None
    if leases and not lease:
        return  # A runner has taken the step up since it was listed.
    output = Output(store, key)
    present, listing = output.present(), store.files.tree(output.path) or {}
    if record := store.read(key):
        selection = Selection(volatile=tuple(record.volatile))
        own = disposable(record, compare(store.files, output.path, record.files, selection), present)
    elif (partial := store.find_partial(key).value) and partial.wrote:
        own = present.intersection(partial.wrote)
    elif last_sign_of_life:
        # Nobody saw the attempt end, but it cannot have outlived its lease.
        early = {name for name in present if name in listing and listing[name].changed <= last_sign_of_life}
        own = early.difference(partial.foreign if partial else ())
    else:
        own = set()
    if leases and lease:
        # The record goes first, so that half a folder is never served. Leases go last, so that an interrupted deletion
        # is found again, and from the lowest up, so that nobody can take the step while the highest is there.
        store.remove_record(key)
        output.delete(own)
        numbered = [f"lease{number}" for number in range(1, lease.number + 1)]
        for suffix in [*(set(books) - set(numbered)), *numbered]:
            store.files.remove(store.sidecar(key, suffix))
        leases.release(key)
    yield Garbage(key, sum(listing[name].size for name in own if name in listing))
    if others := sorted(present - own):
        size = sum(listing[name].size for name in others if name in listing)
        yield Garbage(key, size, f"it is not known to have written {', '.join(first_few(others, 2))}")


def _end_of_last_lease(store: Store, key: str) -> float | None:
    """None if there is no sign of an attempt that did not finish."""
    number, owner = newest(store, key)
    if owner:
        return float(owner["expires"])
    released = store.files.tree(store.sidecar(key, f"lease{number}")) or {}
    if store.find_partial(key).value and "." in released:
        return released["."].changed or math.inf
    return None


def _size(store: Store, path: str) -> int:
    return sum(entry.size for entry in (store.files.tree(path) or {}).values())


def _store_around(store: Store, key: str) -> str | None:
    """The prefix of another store inside this one, if the key's own files give it a shorter name."""
    for kind in "record", "partial":
        path = store.sidecar(key, f"{kind}.json")
        content = unpack(kind, store.files.read(path), path) or {}
        name = content.get("name") or str(content.get("key") or "").rpartition("/")[0]
        if name and (folder := key.rpartition("/")[0]).endswith(f"/{name}"):
            return folder.removesuffix(f"/{name}")
    return None


def _reason_to_leave(found: Found[Record], users: set[str], wanted: Wanted) -> str | None:
    if others := sorted(users.difference(wanted.owners)):
        return f"it is used by {', '.join(first_few(others, 2))}"
    if not users and not wanted.may_delete_unclaimed:
        return "it is not known who uses it (--unclaimed, or unclaimed=True, deletes it anyway)"
    return "its record is damaged" if found.damaged and not found.value else None
