"""Who uses which steps, so that one user of a shared store does not collect another's as garbage."""

import os
import sys
from collections.abc import Callable, Iterable

from marin_steps._canonical import sha256
from marin_steps._errors import StepError
from marin_steps._store.formats import pack, unpack
from marin_steps._store.records import BOOKS, Store


def default_owner() -> str:
    """The running script."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.realpath(script) if script and os.path.isfile(script) else "interactive Python"


def claim(store: Store, owner: str, keys: Iterable[str], warn: Callable[[str], None] = lambda _: None) -> None:
    """Adds to the owner's steps."""
    folder = f"{store.prefix}/{BOOKS}"
    path = f"{folder}/{sha256(owner)[:16]}.claim.json"
    data = store.files.read(path)
    content = unpack("claim", data, path)
    if content is None and data is not None:
        warn(f"Warning: {path} is damaged. It is written again, and then names only the steps that are used now.")
    before = set(content["keys"] if content else ())
    if not before.issuperset(keys := set(keys)):
        store.files.make_folder(folder)
        store.files.write(path, pack("claim", {"owner": owner, "keys": sorted(before | keys)}))


def claims(store: Store) -> dict[str, set[str]]:
    """The keys that each owner has used."""
    folder = f"{store.prefix}/{BOOKS}"
    found = {}
    for path in (f"{folder}/{name}" for name in store.files.children(folder) if name.endswith(".claim.json")):
        content = unpack("claim", store.files.read(path), path)
        if content is None:
            raise StepError(
                f"{path} is damaged, so it is not known which steps are in use. Delete it, and run each pipeline that "
                "uses this store once more."
            )
        found[content["owner"]] = set(content["keys"])
    return found
