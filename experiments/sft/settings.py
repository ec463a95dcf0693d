"""What a fine-tuning can be told, and what it chooses where it is not."""

import math
from dataclasses import dataclass, replace
from typing import Any

from experiments.sft.rows import RowCounts

ENOUGH_STEPS = 200
_TINY_PARAMS, _LARGE_PARAMS = 2e6, 1e8
# A tiny model has little to forget, and has seen neither a chat nor a long row.
_FOR_TINY_MODEL: dict[str, Any] = {"batch_size": 4, "learning_rate": 4e-3}
_MOST_EPOCHS, _MOST_EPOCHS_IF_TINY = 3, 10
# The built-in chats are short, and all alike.
FOR_BUILT_IN_CHATS: dict[str, Any] = {"seq_len": 640, "epochs": 0.6, "max_new_tokens": 128}


@dataclass(frozen=True)
class Settings:
    seq_len: int = 2048
    batch_size: int = 8
    epochs: float = 1
    learning_rate: float = 1e-4
    prompts: int = 200
    max_new_tokens: int = 256

    def steps(self, rows: int) -> int:
        return math.ceil(self.epochs * rows / self.batch_size)


@dataclass(frozen=True)
class Chooser:
    """Fills in what `given` leaves open: first by the model's size, and then by how much there is to train on."""

    given: dict[str, Any]
    params: int
    has_own_chats: bool

    @property
    def is_tiny(self) -> bool:
        return self.params <= _TINY_PARAMS

    def by_size(self) -> Settings:
        if self.is_tiny:
            return self._over(_FOR_TINY_MODEL)
        way = min(1, math.log(self.params / _TINY_PARAMS) / math.log(_LARGE_PARAMS / _TINY_PARAMS))
        rate = _FOR_TINY_MODEL["learning_rate"] ** (1 - way) * Settings.learning_rate**way
        return self._over({"learning_rate": float(f"{rate:.1g}")})

    def with_shorter_rows(self, settings: Settings, counts: RowCounts) -> Settings:
        """Short rows give a small set more steps for the same compute. Every chat that fitted still does."""
        if self.given.keys() & {"seq_len", "epochs"} or settings.steps(counts.rows) >= ENOUGH_STEPS:
            return settings
        needed = 1 << (counts.longest - 1).bit_length() if counts.longest else settings.seq_len
        return replace(settings, seq_len=min(settings.seq_len, needed))

    def with_enough_epochs(self, settings: Settings, counts: RowCounts) -> Settings:
        if "epochs" in self.given or settings.steps(counts.rows) >= ENOUGH_STEPS:
            return settings
        needed = math.ceil(ENOUGH_STEPS * settings.batch_size / counts.rows)
        return replace(settings, epochs=min(needed, _MOST_EPOCHS_IF_TINY if self.is_tiny else _MOST_EPOCHS))

    def fixed_defaults(self, is_run: bool) -> Settings:
        """Stores hold fine-tunings that were made with these, whatever their chats, and those are served."""
        return self._over(_FOR_TINY_MODEL if is_run and self.is_tiny else {})

    def _over(self, defaults: dict[str, Any]) -> Settings:
        return Settings(**defaults | ({} if self.has_own_chats else FOR_BUILT_IN_CHATS) | self.given)
