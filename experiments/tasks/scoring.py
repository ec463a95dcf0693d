"""A model's accuracy on a task, and its bits per byte on the right answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any

from experiments.tasks.items import Item
from experiments.tasks.lengths import TooLong, encode_items


@dataclass(frozen=True)
class TaskScore:
    """It is a stored result. Where every item was left out, `items` is 0 and the figures are NaN."""

    accuracy: float
    """The share of items whose likeliest choice is right: lm-eval's `acc`."""
    accuracy_by_length: float
    """The same, with each log-likelihood divided by its choice's characters: lm-eval's `acc_norm`."""
    bits_per_byte: float
    """All the right answers' bits over all their bytes."""
    items: int
    chance: float
    """The accuracy of guessing, which is 0 for a completion."""
    too_long: TooLong


def score_task(
    model: Any,
    tokenizer_folder: str,
    items: Sequence[Item],
    max_length: int,
    *,
    prefix: Sequence[int] = (),
    on_progress: Callable[[float], object] | None = None,
) -> TaskScore:
    """`prefix` is the ids that the model expects before any text. A ladder's run expects none."""
    from marin_train import log_likelihoods

    encoded, too_long = encode_items(tokenizer_folder, items, max_length, prefix)
    if not encoded:
        return TaskScore(math.nan, math.nan, math.nan, 0, math.nan, too_long)
    requests = [request for each in encoded for request in each.requests]
    found = iter(log_likelihoods(model, requests, on_progress=on_progress))
    scored = [(item, list(islice(found, len(item.choices)))) for item, _ in encoded]
    nats = -sum(choices[item.answer].log_likelihood for item, choices in scored)
    return TaskScore(
        accuracy=fmean(_is_right(item, choices, [1] * len(choices)) for item, choices in scored),
        accuracy_by_length=fmean(_is_right(item, choices, list(map(len, item.choices))) for item, choices in scored),
        bits_per_byte=nats / math.log(2) / sum(_answer_bytes(item) for item, _ in scored),
        items=len(scored),
        chance=fmean(1 / len(choices) if len(choices) > 1 else 0 for _, choices in scored),
        too_long=too_long,
    )


def _is_right(item: Item, choices: list[Any], lengths: list[int]) -> bool:
    if len(choices) == 1:
        return bool(choices[0].is_greedy)
    scores = [choice.log_likelihood / n if n else -math.inf for choice, n in zip(choices, lengths, strict=True)]
    return max(range(len(scores)), key=scores.__getitem__) == item.answer


def _answer_bytes(item: Item) -> int:
    """All that was predicted, the whitespace before the answer included."""
    return len((item.prompt + item.continuation(item.answer)).removeprefix(item.prompt.rstrip()).encode())
