"""The Delphi chat format: exact chat tokens, loss masks and packing."""

from marin_sft._errors import ChatError, NotAChatTokenizer
from marin_sft._format.layout import DELPHI_V0_CHAT_TEMPLATE, render
from marin_sft._format.reply import Reply, parse_reply
from marin_sft._packing.rows import PackedRows, pack
from marin_sft._reading.conversations import Conversation, read_conversations
from marin_sft._tokenizer.encoder import ChatEncoder, Example
from marin_sft._tokenizer.prepare import PreparedTokenizer, prepare_tokenizer

__all__ = [
    "DELPHI_V0_CHAT_TEMPLATE",
    "ChatEncoder",
    "ChatError",
    "Conversation",
    "Example",
    "NotAChatTokenizer",
    "PackedRows",
    "PreparedTokenizer",
    "Reply",
    "pack",
    "parse_reply",
    "prepare_tokenizer",
    "read_conversations",
    "render",
]
