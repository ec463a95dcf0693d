"""Who uses which steps, so that one user of a shared store does not collect another's as garbage."""

from collections.abc import Iterable
from typing import Any

from marin_steps._canonical import sha256
from marin_steps._errors import StepError
from marin_steps._store.formats import pack, unpack
from marin_steps._store.records import BOOKS, Store


def claim(store: Store, owner: str, keys: Iterable[str]) -> None:
    """Adds to the owner's steps."""
    folder = f"{store.prefix}/{BOOKS}"
    path = f"{folder}/{sha256(owner)[:16]}.claim.json"
    before = set((_read(store, path) or {}).get("keys", ()))
    if not before.issuperset(keys := set(keys)):
        store.files.make_folder(folder)
        store.files.write(path, pack("claim", {"owner": owner, "keys": sorted(before | keys)}))


def claims(store: Store) -> dict[str, set[str]]:
    """The keys that each owner has used."""
    folder = f"{store.prefix}/{BOOKS}"
    found = {}
    for path in (f"{folder}/{name}" for name in store.files.children(folder) if name.endswith(".claim.json")):
        content = _read(store, path)
        if content is None:
            raise StepError(
                f"{path} is damaged, so it is not known which steps are in use. Delete it, and run each pipeline that "
                "uses this store once more."
            )
        found[content["owner"]] = set(content["keys"])
    return found


def _read(store: Store, path: str) -> dict[str, Any] | None:
    return unpack("claim", store.files.read(path), path)
