"""The settings of a fine-tuning, and how those that the user leaves open are chosen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from experiments.errors import LadderError
from experiments.runs.weights import EXECUTION
from experiments.sft.rows import Columns, RowCounts, encode_chats, pack_chats

ENOUGH_STEPS = 200
_USUAL_SEQ_LEN = 2048
_TINY_PARAMS, _LARGE_PARAMS = 2e6, 1e8
# A tiny model has little to forget, and has seen neither a chat nor a long row.
_TINY_RATE, _LARGE_RATE = 4e-3, 1e-4
_MOST_EPOCHS, _MOST_EPOCHS_IF_TINY = 3, 10
# A few chats that the model cannot read are outliers. More would change what it learns.
_MOST_TOO_LONG = 0.05


@dataclass(frozen=True)
class Settings:
    """It is a stored result."""

    seq_len: int
    batch_size: int
    epochs: float
    learning_rate: float

    def steps(self, rows: int) -> int:
        return math.ceil(self.epochs * rows / self.batch_size)


@dataclass(frozen=True)
class ChooseSettings:
    chats: tuple[str, ...]
    validation: tuple[str, ...]
    tokenizer: str
    given: dict[str, Any]
    columns: Columns = field(default_factory=dict, metadata={"fingerprint": "unless_default"})
    params: int = field(default=0, metadata=EXECUTION)
    """Of the base model, which the tokenizer's fingerprint covers. So is its `context_length`."""
    context_length: int | None = field(default=None, metadata=EXECUTION)


def choose_settings(config: ChooseSettings) -> Settings:
    chats = encode_chats(config.chats, config.validation, config.tokenizer, config.columns)
    return choose(config.given, config.params, config.context_length, lambda seq_len: pack_chats(chats, seq_len).counts)


def choose(
    given: dict[str, Any], params: int, context_length: int | None, count: Callable[[int], RowCounts]
) -> Settings:
    """First by the model's size, and then by the chats, which `count` packs in rows of a given length."""
    is_tiny = params <= _TINY_PARAMS
    readable = max(_USUAL_SEQ_LEN, context_length or 0)
    settings = replace(Settings(readable, 4 if is_tiny else 8, 1, _learning_rate(params)), **given)
    counts = count(settings.seq_len)
    if "seq_len" not in given:
        _refuse_if_many_are_too_long(counts, readable)
        needed = min(readable, 1 << (counts.longest - 1).bit_length())
        settings = replace(settings, seq_len=max(needed, _USUAL_SEQ_LEN))
        counts = counts if settings.seq_len == readable else count(settings.seq_len)
        # Short rows give a small set more steps for the same compute.
        if "epochs" not in given and needed < settings.seq_len and settings.steps(counts.rows) < ENOUGH_STEPS:
            settings, counts = replace(settings, seq_len=needed), count(needed)
    if "epochs" not in given and settings.steps(counts.rows) < ENOUGH_STEPS:
        enough = math.ceil(ENOUGH_STEPS * settings.batch_size / counts.rows)
        settings = replace(settings, epochs=min(enough, _MOST_EPOCHS_IF_TINY if is_tiny else _MOST_EPOCHS))
    return settings


def _learning_rate(params: int) -> float:
    """A power law between the rates of a tiny model and a large one."""
    share = min(1, max(0, math.log(params / _TINY_PARAMS) / math.log(_LARGE_PARAMS / _TINY_PARAMS)))
    return float(f"{_TINY_RATE ** (1 - share) * _LARGE_RATE**share:.1g}")


def _refuse_if_many_are_too_long(counts: RowCounts, readable: int) -> None:
    if counts.too_long > _MOST_TOO_LONG * counts.total:
        raise LadderError(
            f"{counts.too_long:,} of the {counts.total:,} chats are longer than {readable:,} tokens, the longest row "
            f"that suits this model. --seq-len {readable} leaves them out, and --seq-len {counts.longest} trains on "
            "them all."
        )
