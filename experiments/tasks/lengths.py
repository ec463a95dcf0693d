"""Items as token ids, cut to a model's length as lm-eval cuts them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from marin_data import TextEncoder
from numpy.typing import NDArray

from experiments.errors import LadderError
from experiments.tasks.items import Item

Ids = NDArray[np.int32]
_MOST_NAMED = 5


class Encoded(NamedTuple):
    item: Item
    requests: list[tuple[Ids, Ids]]
    """A context and a continuation for each choice."""


@dataclass(frozen=True)
class TooLong:
    max_length: int
    cut: int
    """Items that were scored without the start of their context."""
    left_out: int
    """Items with a choice that is longer than the model reads."""
    first_cut: tuple[str, ...]
    first_left_out: tuple[str, ...]

    def notes(self) -> list[str]:
        """A sentence for each count that is not zero."""
        limit = f"than the {self.max_length:,} tokens that the model reads"
        said = [
            (self.cut, f"Cut from the left, for being longer {limit}", self.first_cut),
            (self.left_out, f"Left out, for a choice longer {limit}", self.first_left_out),
        ]
        return [
            f"{what}: {count:,} item{'s' * (count > 1)} ({'; '.join(first)}{'; …' * (count > len(first))})."
            for count, what, first in said
            if count
        ]


def too_long(tokenizer: str, items: Sequence[Item], max_length: int) -> TooLong:
    """What scoring would find, without a model."""
    return encode_items(tokenizer, items, max_length)[1]


def encode_items(
    tokenizer: str, items: Sequence[Item], max_length: int, prefix: Sequence[int] = ()
) -> tuple[list[Encoded], TooLong]:
    """The last token is predicted and not read, so a request may have one more than `max_length`."""
    encoder, room = TextEncoder(tokenizer), max_length + 1
    encoded, cut, left_out = [], [], []
    for item in items:
        context, continuations = _encode(encoder, item, prefix)
        longest = max(map(len, continuations))
        if longest > max_length:
            left_out.append(item.origin)
            continue
        if len(context) + longest > room:
            cut.append(item.origin)
        encoded.append(Encoded(item, [(context[-(room - len(ids)) :], ids) for ids in continuations]))
    return encoded, TooLong(max_length, len(cut), len(left_out), (*cut[:_MOST_NAMED],), (*left_out[:_MOST_NAMED],))


def _encode(encoder: TextEncoder, item: Item, prefix: Sequence[int]) -> tuple[Ids, list[Ids]]:
    """A choice's ids are those that follow the context's in the whole text. Trailing whitespace goes with them."""
    bare = item.prompt.rstrip()
    texts = [item.prompt + item.continuation(choice) for choice in range(len(item.choices))]
    context, *wholes = encoder.encode([bare, *texts])
    continuations = [
        whole[len(context) :] if len(whole) > len(context) else encoder.encode([text[len(bare) :]])[0]
        for whole, text in zip(wholes, texts, strict=True)
    ]
    if not all(map(len, continuations)):
        raise LadderError(f"{item.origin}: the tokenizer makes no token of one of its choices.")
    if not len(context) and not prefix:
        if (start := encoder.eos_id if encoder.bos_id is None else encoder.bos_id) is None:
            raise LadderError(f"{item.origin}: the context is empty, and the tokenizer names no token to start from.")
        prefix = [start]
    return np.concatenate([np.array(prefix, np.int32), context]), continuations
