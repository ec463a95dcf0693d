"""The Delphi v0 chat format: which text and markers a conversation becomes, and which are supervised."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Literal, NamedTuple

from marin_sft._errors import ChatError
from marin_sft._format.markers import BLANK_LINE, Marker, Piece, join_pieces
from marin_sft._format.messages import Message, Tool, Turn, check_conversation

DELPHI_V0_CHAT_TEMPLATE: str = files("marin_sft._format").joinpath("delphi_v0.jinja").read_text(encoding="utf-8")

TrainOn = Literal["all", "last"]

_TOOLS_PREAMBLE = (
    "# Tools\n\nYou may call one or more of the following functions. "
    'Emit each call as a JSON object {"name": ..., "arguments": ...} between '
)


class Span(NamedTuple):
    """Pieces that share one loss weight."""

    pieces: list[Piece]
    weight: float = 0.0


def render(
    messages: Sequence[Message],
    tools: Sequence[Tool] | None = None,
    add_generation_prompt: bool = False,
    enable_thinking: bool | None = None,
) -> str:
    """The conversation as text.

    Text cannot tell a marker from a message that quotes one. Use `ChatEncoder` for tokens, which can.
    """
    spans = lay_out(messages, tools)
    if add_generation_prompt:
        spans.append(generation_prompt(enable_thinking))
    return "".join([join_pieces(span.pieces) for span in spans])


def lay_out(messages: Sequence[Message], tools: Sequence[Tool] | None, train_on: TrainOn = "all") -> list[Span]:
    """The opening marker, then a header and a body for each turn."""
    if train_on not in ("all", "last"):
        raise ChatError(f'train_on must be "all" or "last", not {train_on!r}')
    turns, tool_lines = check_conversation(messages, tools)
    if turns[0].role != "system":
        turns.insert(0, Turn("system"))
    spans = [Span([Marker.BEGIN])]
    for turn, weight in zip(turns, _weights(turns, train_on), strict=True):
        spans.append(Span(_header(turn.role)))
        spans.append(Span([*_body(turn, tool_lines), Marker.END_OF_TURN], weight))
    return spans


def generation_prompt(enable_thinking: bool | None) -> Span:
    no_thoughts: list[Piece] = [Marker.THINK, BLANK_LINE, Marker.THINK_END, BLANK_LINE]
    return Span(_header("assistant") + (no_thoughts if enable_thinking is False else []))


def _weights(turns: list[Turn], train_on: TrainOn) -> list[float]:
    weights = [float(turn.role == "assistant") if turn.weight is None else float(turn.weight) for turn in turns]
    if train_on == "all":
        return weights
    last = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=None)
    return [weight if index == last else 0.0 for index, weight in enumerate(weights)]


def _header(role: str) -> list[Piece]:
    return [Marker.HEADER, role, Marker.HEADER_END, BLANK_LINE]


def _body(turn: Turn, tool_lines: list[str]) -> Iterator[Piece]:
    """Never two strings in a row: each is all the text between two markers, which is what a tokenizer sees."""
    if turn.role == "tool":
        yield from (Marker.RESULT, f"\n{turn.content}\n", Marker.RESULT_END)
    elif turn.role == "system" and tool_lines:
        yield (turn.content + BLANK_LINE if turn.content else "") + _TOOLS_PREAMBLE
        yield from (Marker.CALL, " and ", Marker.CALL_END, ":\n\n" + "\n".join(tool_lines))
    else:
        text = turn.content
        if turn.reasoning:
            yield from (Marker.THINK, f"\n{turn.reasoning}\n", Marker.THINK_END)
            text = BLANK_LINE + text
        for call in turn.calls:
            yield from (text + "\n", Marker.CALL, f"\n{call}\n", Marker.CALL_END)
            text = ""
        if text:
            yield text
