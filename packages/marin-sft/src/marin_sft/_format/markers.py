"""The tokens that give a conversation its structure."""

import re
from enum import Enum


class Marker(Enum):
    """Deliberately not a string, so that no text is ever taken for a marker."""

    BEGIN = "<|begin_of_text|>"
    HEADER = "<|start_header_id|>"
    HEADER_END = "<|end_header_id|>"
    END_OF_TURN = "<|eot_id|>"
    THINK = "<|start_think|>"
    THINK_END = "<|end_think|>"
    CALL = "<|tool_call|>"
    CALL_END = "<|tool_call_end|>"
    RESULT = "<|tool_result|>"
    RESULT_END = "<|tool_result_end|>"


Piece = str | Marker

# Follows every header and every think block, and so ends every generation prompt.
BLANK_LINE = "\n\n"

_ANY_MARKER = re.compile("(" + "|".join(re.escape(marker.value) for marker in Marker) + ")")


def join_pieces(pieces: list[Piece]) -> str:
    return "".join([piece if isinstance(piece, str) else piece.value for piece in pieces])


def split_pieces(text: str) -> list[Piece]:
    """Reads everything that is spelt like a marker as one."""
    return [Marker(part) if index % 2 else part for index, part in enumerate(_ANY_MARKER.split(text)) if part]
