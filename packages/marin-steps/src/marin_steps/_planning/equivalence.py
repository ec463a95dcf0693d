"""Finding a finished step that was asked for in other words."""

import copy
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from marin_steps._canonical import Json, sha256
from marin_steps._identity.step import ArtifactStep
from marin_steps._store.records import Store

T = TypeVar("T")
Essence: TypeAlias = Callable[[Json], Json]


class Equivalents:
    """It reads each record once, since what a key was asked for never changes."""

    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self._store, self._warn = store, warn
        self._requests: dict[str, tuple[str, Json]] = {}
        self._essences: dict[tuple[Essence, str], str] = {}

    def find(self, step: ArtifactStep[T], essence: Essence) -> ArtifactStep[T]:
        keys = self._store.keys_named(step.name)
        # In the order of their fingerprints, which neither a rebuild nor a copy of the store changes.
        others = [key for key in keys if key[:-12] == step._key[:-12] and key != step._key]
        if not others or (step._key in keys and self._read(step._key)):
            return step
        wanted = sha256(essence(step.canonical_config()))
        for key in filter(self._read, others):
            fingerprint, config = self._requests[key]
            if (essence, key) not in self._essences:
                self._essences[essence, key] = sha256(essence(copy.deepcopy(config)))
            if self._essences[essence, key] == wanted:
                return step._standing_for(fingerprint, config)
        return step

    def _read(self, key: str) -> bool:
        if key not in self._requests:
            found = self._store.find(key)
            if found.value:
                self._requests[key] = found.value.fingerprint, found.value.config
            elif found.damaged:
                self._warn(f"Warning: {found.damaged[0]}, so the output in {self._store.output(key)} cannot be used.")
        return key in self._requests
