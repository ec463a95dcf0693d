"""For a program that changes how it spells its steps, and wants to keep their outputs where they are."""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass

from marin_steps._canonical import Json, sha256
from marin_steps._errors import StepError
from marin_steps._files import files_at, resolve_prefix
from marin_steps._identity.context import ConfigEncoder
from marin_steps._secrets import masked
from marin_steps._store.aliases import Aliases, lookup
from marin_steps._store.claims import claim, claims
from marin_steps._store.formats import Record, now, split_key
from marin_steps._store.lease import is_active, newest
from marin_steps._store.patterns import Selection
from marin_steps._store.records import Store
from marin_steps._store.results import encode_result

__all__ = ["Migration", "StoredStep", "canonical"]


def canonical(value: object) -> Json:
    """The canonical form of a value in a config."""
    return ConfigEncoder().encode(value, "value")


@dataclass(frozen=True)
class StoredStep:
    """`fingerprint`, `config` and `result` are None while it is unfinished."""

    key: str
    name: str
    version: str
    fingerprint: str | None
    config: Json  # In the canonical form.
    inputs: tuple[str, ...]  # Their keys.
    result: Json  # In the stored form.
    is_finished: bool
    is_intact: bool  # Its files are all there, with the right sizes.
    is_active: bool  # A runner holds its lease now.
    folder: str
    code: dict[str, str]  # A digest of each definition that it used, by MODULE:NAME.


class Migration:
    """Changes the records of a store, and moves no output. It may be killed at any point, and run again."""

    def __init__(self, prefix: str | os.PathLike[str] | None = None) -> None:
        self._store = Store(resolve_prefix(prefix))
        self._aliases: dict[str, str | None] = {}
        self._added: dict[str, list[str]] = {}  # From the key of each added result to those of its inputs.

    def steps(self) -> list[StoredStep]:
        """Every finished or unfinished step, in the order of their keys."""
        return [step for key in self._keys() if (step := self._describe(key))]

    def alias(self, name: str, version: str, config_json: Json, input_keys: Iterable[str], key: str | None) -> None:
        """After `commit`, the step that is asked for so is the one stored under `key`. The latest call counts.

        `config_json` and `input_keys` name each dependency by the key under which it is stored. A `key` of None takes
        an earlier alias back.
        """
        if key is not None:
            split_key(key)
        self._aliases[lookup(name, version, config_json, input_keys)] = key

    def add_result(self, name: str, version: str, config_json: Json, input_keys: Iterable[str], result: object) -> str:
        """Stores a finished step without files that is asked for so, unless it was added before. Returns its key."""
        store, input_keys = self._store, sorted(set(input_keys))
        fingerprint = sha256({"result of": lookup(name, version, config_json, input_keys)})
        stored, hashed = encode_result(result, store.prefix)
        record = Record(
            name,
            version,
            fingerprint,
            masked(config_json),
            files={},
            volatile=[],
            finished=now(),
            result=stored,
            result_digest=sha256(hashed),
            inputs={key: found.digest for key in input_keys if (found := store.read(key))},
            accepted_packages=[],
        )
        self.alias(name, version, config_json, input_keys, record.key)
        self._added[record.key] = input_keys
        if store.read(record.key) is None:
            store.files.make_folder(store.books(name))
            store.files.make_folder(store.output(record.key))
            store.replace(record)
        return record.key

    def replace_result(self, key: str, result: object) -> None:
        """The step keeps its digest, so nothing that was built from it becomes stale."""
        if (record := self._store.read(key)) is None:
            raise StepError(f"{self._store.prefix} holds no finished step {key}.")
        self._store.replace(dataclasses.replace(record, result=encode_result(result, self._store.prefix)[0]))

    def accept_code(self, packages: Iterable[str]) -> None:
        """Declares that the code in these top-level packages is unchanged, whatever it is when a step is next used."""
        store, packages = self._store, {packages} if isinstance(packages, str) else set(packages)
        for key in self._keys():
            if (record := store.read(key)) and not record.location:
                # Of a step further up, a record keeps one hash of all its code, in which packages cannot be told apart.
                upstream = {above: known | {"code": None} for above, known in record.upstream.items()}
                accepted = sorted(packages.union(record.accepted_packages or ()))
                store.replace(dataclasses.replace(record, accepted_packages=accepted, upstream=upstream))
            if partial := store.find_partial(key).value:
                accepted = sorted(packages.union(partial.accepted_packages or ()))
                store.write_partial(key, dataclasses.replace(partial, accepted_packages=accepted))

    def commit(self) -> None:
        """Adds the aliases to the store's table, all at once."""
        for owner, used in claims(self._store).items() if self._added else ():
            claim(self._store, owner, [key for key, inputs in self._added.items() if used.intersection(inputs)])
        if self._aliases:
            table = Aliases.read(self._store).table | self._aliases
            Aliases({asked: key for asked, key in table.items() if key}).write(self._store)

    def _keys(self) -> list[str]:
        return sorted(key for key, _ in self._store.walk())

    def _describe(self, key: str) -> StoredStep | None:
        store = self._store
        record = store.read(key)
        partial = None if record else store.find_partial(key).value
        is_leased = is_active(newest(store, key)[1])
        if not (record or partial or is_leased):
            return None
        name, version, _ = split_key(key)
        folder = (record and record.location) or store.output(key)
        return StoredStep(
            key,
            name,
            version,
            fingerprint=record.fingerprint if record else None,
            config=record.config if record else None,
            inputs=tuple(record.inputs if record else partial.inputs if partial else ()),
            result=record.result if record else None,
            is_finished=record is not None,
            is_intact=record is not None and _has_its_files(record, folder),
            is_active=is_leased,
            folder=folder,
            code=record.code if record else partial.code if partial else {},
        )


def _has_its_files(record: Record, folder: str) -> bool:
    if record.location:  # Outside data may lie anywhere, and a run checks it.
        return True
    listing = Selection().list(files_at(folder), folder) or {}
    own = {name: entry["size"] for name, entry in record.files.items() if name not in record.foreign}
    return all(name in listing and listing[name].size == size for name, size in own.items())
