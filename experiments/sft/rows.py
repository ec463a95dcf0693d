"""From chat files to a chat tokenizer and to packed rows."""

import json
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import fsspec
from marin_data import store_rows
from marin_sft import (
    ChatEncoder,
    Conversation,
    PackedRows,
    PreparedTokenizer,
    pack,
    prepare_tokenizer,
    read_conversations,
)

from experiments.errors import LadderError
from experiments.files import copy_folder, local_copy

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
    train, held_out = _split(list(read_chats(config.chats)), list(read_chats(config.validation)))

    def packed(conversations: list[Conversation]) -> PackedRows:
        return pack((encoder.encode(c.messages, c.tools) for c in conversations), config.seq_len, pad_id=encoder.pad_id)

    rows, scored = packed(train), packed(held_out)
    store_rows([rows], f"{config.folder}/cache", config.tokenizer, validation=[scored])
    with fsspec.open(f"{config.folder}/{HELD_OUT_FILE}", "wt", encoding="utf-8") as file:
        file.writelines(json.dumps({"messages": c.messages, "tools": c.tools}) + "\n" for c in held_out)
    return RowCounts(
        conversations=len(train) - rows.dropped,
        held_out=len(held_out) - scored.dropped,
        too_long=rows.too_long + scored.too_long,
        unsupervised=rows.unsupervised + scored.unsupervised,
        rows=len(rows.tokens),
        padding=rows.padding,
    )


def read_chats(locations: Iterable[str]) -> Iterator[Conversation]:
    for location in locations:
        with local_copy(location) as path:
            yield from read_conversations(path)


def _split(chats: list[Conversation], held_out: list[Conversation]) -> tuple[list[Conversation], list[Conversation]]:
    """Without validation files, the conversations with the lowest hashes are held out. No copy of one is trained on."""

    def text(conversation: Conversation) -> bytes:
        return json.dumps([conversation.messages, conversation.tools], sort_keys=True).encode()

    if not held_out:
        distinct = {text(conversation): conversation for conversation in chats}
        count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(distinct))))
        held_out = [distinct[key] for key in sorted(distinct, key=zlib.crc32)[:count]]
    reserved = set(map(text, held_out))
    if not (train := [conversation for conversation in chats if text(conversation) not in reserved]):
        raise LadderError("Every conversation is held out, so none is left to train on. Give more conversations.")
    return train, held_out
