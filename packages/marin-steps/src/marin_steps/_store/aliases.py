"""Steps that are stored under the key of an earlier spelling. docs/step-format.md is the specification."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from marin_steps._canonical import Json, dumps, sha256
from marin_steps._errors import StepError
from marin_steps._files import is_local
from marin_steps._secrets import masked
from marin_steps._store.formats import pack, unpack
from marin_steps._store.records import BOOKS, Store

_COPIES = "aliases.json", "aliases.spare"

_last_read: dict[str, tuple[object, Aliases]] = {}  # By prefix: the stamps of the two files, and their content.


def lookup(name: str, version: str, config: Json, input_keys: Iterable[str]) -> str:
    """How a step is asked for, with each dependency named by the key under which it is stored."""
    return sha256({"step": f"{name}@{version}", "config": masked(config), "inputs": sorted(set(input_keys))})


class Aliases:
    def __init__(self, table: dict[str, str], is_sound: bool = True) -> None:
        self.table, self.is_sound = table, is_sound  # Unsound if one of the two copies is missing or damaged.
        self._keys: dict[str, str] = {}  # From a step's own key to the one that it is stored under.

    @staticmethod
    def read(store: Store) -> Aliases:
        folder = f"{store.prefix}/{BOOKS}"
        aliases = Aliases({})
        if set(_COPIES).intersection(store.files.children(folder)):
            paths = [f"{folder}/{name}" for name in _COPIES]
            first, spare = (unpack("aliases", store.files.read(path), path) for path in paths)
            if not (content := first or spare):
                raise StepError(f"{' and '.join(paths)} are damaged. Delete them, and migrate the store again.")
            aliases = Aliases(content["aliases"], is_sound=first == spare)
        _last_read[store.prefix] = None, aliases
        return aliases

    @staticmethod
    def without_network(prefix: str) -> Aliases:
        """Today's table on a disk. At a URL, the one that this process last read."""
        stamps, aliases = _last_read.get(prefix, (None, Aliases({})))
        if is_local(prefix):
            store = Store(prefix)
            if (now := [store.files.tree(f"{prefix}/{BOOKS}/{name}") for name in _COPIES]) != stamps:
                aliases = Aliases.read(store)
                _last_read[prefix] = now, aliases
        return aliases

    def write(self, store: Store) -> None:
        store.files.make_folder(f"{store.prefix}/{BOOKS}")
        for name in _COPIES:
            store.files.write(f"{store.prefix}/{BOOKS}/{name}", pack("aliases", {"aliases": self.table}))
        self.is_sound = True
        _last_read[store.prefix] = None, Aliases(dict(self.table))

    def key_of(self, step: Any) -> str:
        """Of an `ArtifactStep`, which cannot be imported here since it imports this."""
        if not self.table:
            return str(step._key)
        pending = [step]
        while pending:
            each = pending.pop()
            if each._key in self._keys:
                continue
            if unknown := [above for above in each._request.dependencies if above._key not in self._keys]:
                pending += [each, *unknown]
            else:
                stored = {above._key: self._keys[above._key] for above in each._request.dependencies}
                config = with_stored_keys(each._request.config, stored)
                self._keys[each._key] = self.table.get(
                    lookup(each.name, each.version, config, stored.values()), each._key
                )
        return self._keys[step._key]


def with_stored_keys(config: Json, stored: Mapping[str, str]) -> Json:
    """The canonical config as it would be if each dependency had the key under which it is stored."""
    moved = [own for own, key in stored.items() if own != key]
    if not moved:
        return config
    pattern = re.compile("|".join(map(re.escape, moved)))

    def replaced(value: Json) -> Json:
        match value:
            case str():
                return pattern.sub(lambda match: stored[match[0]], value)
            case list():
                return list(map(replaced, value))
            case {"mapping": list(items)} | {"set": list(items)} | {"frozenset": list(items)} if len(value) == 1:
                is_sorted = items == sorted(items, key=dumps)  # An OrderedDict need not be.
                return {next(iter(value)): sorted(replaced(items), key=dumps) if is_sorted else replaced(items)}
            case dict():
                return {name: replaced(item) for name, item in value.items()}
        return value

    return replaced(config)
