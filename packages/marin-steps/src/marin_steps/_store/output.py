"""Making room in a step's folder. A file is deleted only if the step is known to have written it as it is."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from marin_steps._store.formats import Record
from marin_steps._store.manifest import Difference
from marin_steps._store.records import Store


def written_by(record: Record, present: set[str]) -> set[str]:
    """Those of the files that bear a name which the finished step gave them."""
    return present & {*record.files, *record.unhashed} - set(record.foreign)


def disposable(record: Record, difference: Difference, present: set[str]) -> set[str]:
    """Those that it wrote and that nobody has edited since."""
    return written_by(record, present) - difference.damaged.keys() if record.wrote_all_files else set()


class Output:
    def __init__(self, store: Store, key: str) -> None:
        self._store, self._files, self._key = store, store.files, key
        self.path = store.output(key)
        self.kept = store.sidecar(key, "kept")

    def present(self) -> set[str]:
        return self._files.entries(self.path)

    def delete(self, names: Iterable[str], folder: str | None = None) -> None:
        folder = folder or self.path
        self._for_each(names, lambda name: self._files.remove(f"{folder}/{name}"))
        self._files.remove_empty_folders(folder)

    def set_aside(self, names: Iterable[str]) -> str:
        """Moves them to a new folder, for the user to look at or delete."""
        folders = (self._store.sidecar(self._key, f"aside{number}") for number in itertools.count(1))
        folder = next(each for each in folders if not self._files.entries(each))
        self._move(names, self.path, folder)
        return folder

    def keep(self, names: set[str]) -> set[str]:
        """Moves them out of the step's way until `bring_back`. Returns those that were moved."""
        names = names and names - self._files.entries(self.kept)
        self._move(names, self.path, self.kept)
        return names

    def kept_names(self) -> set[str]:
        return self._files.entries(self.kept)

    def bring_back(self, names: Iterable[str]) -> None:
        self._move(names, self.kept, self.path)

    def _move(self, names: Iterable[str], source: str, target: str) -> None:
        if names := sorted(names):
            self._for_each(names, lambda name: self._files.move(f"{source}/{name}", f"{target}/{name}"))
            self._files.remove_empty_folders(source)

    def _for_each(self, names: Iterable[str], action: Callable[[str], None]) -> None:
        with ThreadPoolExecutor(16) as pool:
            list((map if self._store.is_local else pool.map)(action, names))
