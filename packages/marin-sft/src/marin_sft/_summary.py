"""Counts what a data set holds, and what packing it would give, without keeping its tokens."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from marin_sft._format.layout import TrainOn
from marin_sft._format.markers import Marker, split_pieces
from marin_sft._format.messages import ROLES, check_conversation
from marin_sft._format.reply import parse_call
from marin_sft._packing.bins import fill_bins
from marin_sft._reading.conversations import Conversation
from marin_sft._tokenizer.encoder import ChatEncoder

_PERCENTILES = {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}


def summarise(
    conversations: Iterable[Conversation], encoder: ChatEncoder | None, train_on: TrainOn, seq_len: int
) -> dict[str, Any]:
    totals: Counter[str] = Counter()
    lengths, supervised = [], []
    for conversation in conversations:
        totals.update(_counts(conversation))
        if encoder:
            example = encoder.encode(conversation.messages, conversation.tools, train_on=train_on)
            lengths.append(len(example.tokens))
            supervised.append(int(np.count_nonzero(example.loss_weight)))
    if not lengths:
        return dict(totals)
    return {
        **totals,
        "tokens": sum(lengths),
        "supervised_tokens": sum(supervised),
        **{f"{name}_tokens": int(np.percentile(lengths, q, method="higher")) for name, q in _PERCENTILES.items()},
        **_packing([length for length, count in zip(lengths, supervised, strict=True) if count], seq_len),
        "dropped_unsupervised": supervised.count(0),
    }


def _counts(conversation: Conversation) -> dict[str, int]:
    turns, tools = check_conversation(conversation.messages, conversation.tools)
    texts = [*tools, *(text for turn in turns for text in (turn.content, turn.reasoning, *turn.calls))]
    return {
        "conversations": 1,
        "conversations_with_tools": int(bool(tools)),
        "conversations_quoting_markers": int(any(isinstance(p, Marker) for t in texts for p in split_pieces(t))),
        **{f"{role}_messages": sum(turn.role == role for turn in turns) for role in ROLES},
        "replies_with_reasoning": sum(bool(turn.reasoning) for turn in turns),
        "tool_calls": sum(len(turn.calls) for turn in turns),
        "malformed_tool_calls": sum(_is_malformed(call) for turn in turns for call in turn.calls),
    }


def _is_malformed(call: str) -> bool:
    """Arguments that are a string are written as they are, so a data set can teach calls that nothing can parse."""
    try:
        parse_call(call)
    except ValueError:
        return True
    return False


def _packing(lengths: list[int], seq_len: int) -> dict[str, float]:
    fitting = [length for length in lengths if length <= seq_len]
    rows = len(fill_bins(fitting, seq_len))
    return {
        "seq_len": seq_len,
        "rows": rows,
        "padding": 1 - sum(fitting) / (rows * seq_len) if rows else 0.0,
        "dropped_too_long": len(lengths) - len(fitting),
    }
