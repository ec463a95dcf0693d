"""From chat files to a chat tokenizer and to packed rows."""

import contextlib
import json
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from marin_data import store_rows
from marin_sft import (
    ChatEncoder,
    Conversation,
    Example,
    PackedRows,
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
Columns = dict[str, str | None]
"""What the keys of a chat file mean, as marin-sft takes it."""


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
    columns: Columns = field(default_factory=dict, metadata={"fingerprint": "unless_default"})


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

    @property
    def total(self) -> int:
        return self.conversations + self.held_out + self.too_long + self.unsupervised


@dataclass(frozen=True)
class _Chat:
    conversation: Conversation
    example: Example
    text: bytes

    def fits(self, seq_len: int) -> bool:
        return len(self.example.tokens) <= seq_len and bool(self.example.loss_weight.any())


@dataclass(frozen=True)
class EncodedChats:
    chats: list[_Chat]
    validation: list[_Chat]
    pad_id: int


@dataclass(frozen=True)
class PackedChats:
    train: PackedRows
    scored: PackedRows
    held_out: list[Conversation]
    counts: RowCounts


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
    packed = pack_chats(encode_chats(config.chats, config.validation, config.tokenizer, config.columns), config.seq_len)
    store_rows([packed.train], f"{config.folder}/cache", config.tokenizer, validation=[packed.scored])
    with open_file(f"{config.folder}/{HELD_OUT_FILE}", "wt") as file:
        for conversation in packed.held_out:
            print(json.dumps({"messages": conversation.messages, "tools": conversation.tools}), file=file)
    return packed.counts


def encode_chats(chats: Iterable[str], validation: Iterable[str], tokenizer: str, columns: Columns) -> EncodedChats:
    encoder = load_encoder(tokenizer)

    def encoded(chat: Conversation) -> _Chat:
        text = json.dumps([chat.messages, chat.tools], sort_keys=True).encode()
        return _Chat(chat, encoder.encode(chat.messages, chat.tools), text)

    own, held_out = ([encoded(chat) for chat in read_chats(files, columns)] for files in (chats, validation))
    return EncodedChats(own, held_out, encoder.pad_id)


def pack_chats(encoded: EncodedChats, seq_len: int) -> PackedChats:
    _require_some(encoded.chats, "chats", seq_len)
    if encoded.validation:
        _require_some(encoded.validation, "--validation chats", seq_len)
    train, held_out = _split(encoded.chats, encoded.validation, seq_len)
    rows, scored = (pack([chat.example for chat in part], seq_len, pad_id=encoded.pad_id) for part in (train, held_out))
    counts = RowCounts(
        conversations=len(train) - rows.dropped,
        held_out=len(held_out) - scored.dropped,
        too_long=rows.too_long + scored.too_long,
        unsupervised=rows.unsupervised + scored.unsupervised,
        rows=len(rows.tokens),
        padding=rows.padding,
        longest=max(_lengths([*train, *held_out])),
    )
    return PackedChats(rows, scored, [chat.conversation for chat in held_out], counts)


def read_chats(locations: Iterable[str], columns: Columns) -> Iterator[Conversation]:
    with contextlib.ExitStack() as copies:
        paths = [copies.enter_context(local_copy(location)) for location in locations]
        yield from read_conversations(paths, columns=columns)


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


def _split(chats: list[_Chat], given: list[_Chat], seq_len: int) -> tuple[list[_Chat], list[_Chat]]:
    """No copy of a held-out chat is trained on. If either side gets no chat that fits, only those are drawn from."""
    usable = [chat for chat in chats if chat.fits(seq_len)]
    for pool in chats, usable:
        held_out = given or _lowest_hashes(pool)
        reserved = {chat.text for chat in held_out}
        if any(chat.fits(seq_len) for chat in held_out) and any(chat.text not in reserved for chat in usable):
            return [chat for chat in chats if chat.text not in reserved], held_out
    remedy = "Give more chats, or raise --seq-len" if len(usable) < len(_lengths(chats)) else "Give more chats"
    raise LadderError(
        f"Of {len(chats):,} chats, {len(usable):,} can be used, and holding out leaves none to train on. {remedy}."
    )


def _lowest_hashes(chats: list[_Chat]) -> list[_Chat]:
    distinct = {chat.text: chat for chat in chats}
    count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(distinct))))
    return [distinct[text] for text in sorted(distinct, key=zlib.crc32)[:count]]
