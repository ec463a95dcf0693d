"""Who uses which steps, so that one user of a shared store does not collect another's as garbage."""

from collections.abc import Iterable

from marin_steps._canonical import sha256
from marin_steps._store.formats import pack, unpack
from marin_steps._store.records import BOOKS, Store


def claim(store: Store, owner: str, keys: Iterable[str]) -> None:
    """Adds to the owner's steps."""
    folder = f"{store.prefix}/{BOOKS}"
    path = f"{folder}/{sha256(owner)[:16]}.claim.json"
    before = _read(store, path)[1]
    if not before.issuperset(keys := set(keys)):
        store.files.make_folder(folder)
        store.files.write(path, pack("claim", {"owner": owner, "keys": sorted(before | keys)}))


def claims(store: Store) -> dict[str, set[str]]:
    """The keys that each owner has used."""
    folder = f"{store.prefix}/{BOOKS}"
    names = [name for name in store.files.children(folder) if name.endswith(".claim.json")]
    return dict(_read(store, f"{folder}/{name}") for name in names)


def _read(store: Store, path: str) -> tuple[str, set[str]]:
    content = unpack("claim", store.files.read(path), path) or {}
    return str(content.get("owner")), set(content.get("keys", ()))
