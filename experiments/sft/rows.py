"""From chat files to a chat tokenizer and to packed rows."""

import contextlib
import json
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from marin_data import store_rows
from marin_sft import (
    ChatEncoder,
    Conversation,
    Example,
    PreparedTokenizer,
    pack,
    prepare_tokenizer,
    read_conversations,
)

from experiments.errors import LadderError
from experiments.files import copy_folder, local_copy, open_file

HELD_OUT_FILE = "held-out.jsonl"
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 500


@dataclass(frozen=True)
class TokenizerConfig:
    source: str
    folder: str


@dataclass(frozen=True)
class RowsConfig:
    chats: tuple[str, ...]
    validation: tuple[str, ...]
    tokenizer: str
    seq_len: int
    folder: str


@dataclass(frozen=True)
class RowCounts:
    conversations: int
    held_out: int
    too_long: int
    unsupervised: int
    rows: int
    padding: float
    longest: int = 0
    """The tokens of the longest conversation, dropped or not. 0 where it was not counted."""


def prepare(config: TokenizerConfig) -> PreparedTokenizer:
    with local_copy(config.source) as source, tempfile.TemporaryDirectory() as scratch:
        prepared = prepare_tokenizer(source, scratch)
        copy_folder(scratch, config.folder)
    return prepared


def load_encoder(folder: str) -> ChatEncoder:
    with local_copy(folder) as local:
        return ChatEncoder(local)


def encode_and_pack(config: RowsConfig) -> RowCounts:
    """Writes a marin-data cache of whole rows, and the held-out conversations beside it."""
    encoder = load_encoder(config.tokenizer)

    def encoded(locations: Iterable[str]) -> list[_Chat]:
        return [_Chat.of(conversation, encoder, config.seq_len) for conversation in read_chats(locations)]

    chats, held_out = encoded(config.chats), encoded(config.validation)
    _require_some(chats, "chats", config.seq_len)
    if held_out:
        _require_some(held_out, "--validation chats", config.seq_len)
    train, held_out = _split(chats, held_out)
    rows, scored = (
        pack([c.example for c in part], config.seq_len, pad_id=encoder.pad_id) for part in (train, held_out)
    )
    store_rows([rows], f"{config.folder}/cache", config.tokenizer, validation=[scored])
    with open_file(f"{config.folder}/{HELD_OUT_FILE}", "wt") as file:
        for conversation in (chat.conversation for chat in held_out):
            print(json.dumps({"messages": conversation.messages, "tools": conversation.tools}), file=file)
    return RowCounts(
        conversations=len(train) - rows.dropped,
        held_out=len(held_out) - scored.dropped,
        too_long=rows.too_long + scored.too_long,
        unsupervised=rows.unsupervised + scored.unsupervised,
        rows=len(rows.tokens),
        padding=rows.padding,
        longest=max(_lengths([*train, *held_out])),
    )


def read_chats(locations: Iterable[str]) -> Iterator[Conversation]:
    with contextlib.ExitStack() as copies:
        yield from read_conversations(copies.enter_context(local_copy(location)) for location in locations)


@dataclass(frozen=True)
class _Chat:
    conversation: Conversation
    example: Example
    text: bytes
    is_usable: bool

    @classmethod
    def of(cls, conversation: Conversation, encoder: ChatEncoder, seq_len: int) -> "_Chat":
        example = encoder.encode(conversation.messages, conversation.tools)
        text = json.dumps([conversation.messages, conversation.tools], sort_keys=True).encode()
        return cls(conversation, example, text, len(example.tokens) <= seq_len and bool(example.loss_weight.any()))


def _lengths(chats: list[_Chat]) -> list[int]:
    return [len(chat.example.tokens) for chat in chats if chat.example.loss_weight.any()]


def _require_some(chats: list[_Chat], what: str, seq_len: int) -> None:
    if not (lengths := _lengths(chats)):
        raise LadderError(f"None of the {len(chats):,} {what} has a reply to train on.")
    if min(lengths) > seq_len:
        raise LadderError(
            f"All {len(lengths):,} {what} are longer than a row of {seq_len:,} tokens. The shortest needs "
            f"--seq-len {min(lengths)}, and the longest --seq-len {max(lengths)}."
        )


def _split(chats: list[_Chat], given: list[_Chat]) -> tuple[list[_Chat], list[_Chat]]:
    """No copy of a held-out chat is trained on. A draw that leaves a side nothing is repeated among the usable."""
    usable = [chat for chat in chats if chat.is_usable]
    for pool in chats, usable:
        held_out = given or _lowest_hashes(pool)
        reserved = {chat.text for chat in held_out}
        if any(chat.is_usable for chat in held_out) and any(chat.text not in reserved for chat in usable):
            return [chat for chat in chats if chat.text not in reserved], held_out
    remedy = "Give more chats" + ", or raise --seq-len" * (len(usable) < len(_lengths(chats)))
    raise LadderError(
        f"Of {len(chats):,} chats, {len(usable):,} can be used, and holding out leaves none to train on. {remedy}."
    )


def _lowest_hashes(chats: list[_Chat]) -> list[_Chat]:
    distinct = {chat.text: chat for chat in chats}
    count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(distinct))))
    return [distinct[text] for text in sorted(distinct, key=zlib.crc32)[:count]]
