"""A model's accuracy on a task, and its bits per byte on the right answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from experiments.tasks.items import Item
from experiments.tasks.lengths import Encoded, TooLong, encode_items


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


class Scored(NamedTuple):
    item: Item
    log_likelihoods: list[float]
    """Of each choice, in nats."""
    is_greedy: bool
    """Whether the model would write the right answer at temperature 0."""
    answer_bytes: int
    """Of all that was predicted for the right answer, the whitespace before it included."""

    def is_right(self, by_length: bool = False) -> bool:
        if len(self.item.choices) == 1:
            return self.is_greedy
        lengths = [max(len(choice), 1) if by_length else 1 for choice in self.item.choices]
        scores = [score / length for score, length in zip(self.log_likelihoods, lengths, strict=True)]
        return max(range(len(scores)), key=scores.__getitem__) in self.item.right_choices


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
    encoded, too_long = encode_items(tokenizer_folder, items, max_length, prefix)
    return summarize(score_items(model, encoded, on_progress), too_long)


def score_items(
    model: Any, encoded: Sequence[Encoded], on_progress: Callable[[float], object] | None = None
) -> list[Scored]:
    from marin_train import log_likelihoods

    requests = [(request.context, request.continuation) for each in encoded for request in each.requests]
    found = iter(log_likelihoods(model, requests, on_progress=on_progress))
    scored = []
    for item, own_requests in encoded:
        choices = list(islice(found, len(item.choices)))
        scores, answer = [choice.log_likelihood for choice in choices], own_requests[item.answer].scored_text
        scored.append(Scored(item, scores, choices[item.answer].is_greedy, len(answer.encode())))
    return scored


def summarize(scored: Sequence[Scored], too_long: TooLong) -> TaskScore:
    if not scored:
        return TaskScore(math.nan, math.nan, math.nan, 0, math.nan, too_long)
    items = [each.item for each in scored]
    nats = -sum(each.log_likelihoods[each.item.answer] for each in scored)
    return TaskScore(
        accuracy=fmean(each.is_right() for each in scored),
        accuracy_by_length=fmean(each.is_right(by_length=True) for each in scored),
        bits_per_byte=nats / math.log(2) / sum(each.answer_bytes for each in scored),
        items=len(items),
        chance=fmean(len(item.right_choices) / len(item.choices) if len(item.choices) > 1 else 0 for item in items),
        too_long=too_long,
    )
