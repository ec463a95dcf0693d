"""Reads what a model generated back into a message."""

import json
from dataclasses import dataclass
from typing import Any

from marin_sft._errors import describe
from marin_sft._format.markers import BLANK_LINE, Marker, Piece, join_pieces, split_pieces
from marin_sft._format.messages import split_reasoning, to_json


@dataclass(frozen=True)
class Reply:
    """An assistant message, and what was malformed in the turn that it was read from."""

    message: dict[str, Any]
    problems: tuple[str, ...]


def parse_reply(text: str) -> Reply:
    """Reads what follows a generation prompt, up to and including `<|eot_id|>`.

    Malformed output never raises: it is listed in `problems`, and what could not be read stays in the content.
    """
    return parse_pieces(split_pieces(text))


def parse_pieces(pieces: list[Piece]) -> Reply:
    problems: list[str] = []
    reasoning, rest = _take_reasoning(_take_turn(pieces, problems), problems)
    content, calls = _take_calls(rest, problems)
    message: dict[str, Any] = {"role": "assistant", "content": content}
    # Even when it is empty, the key stops `render` from looking for reasoning inside the content.
    if reasoning or split_reasoning(content) != ("", content):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return Reply(message, tuple(dict.fromkeys(problems)))


def _take_turn(pieces: list[Piece], problems: list[str]) -> list[Piece]:
    if Marker.END_OF_TURN not in pieces:
        problems.append(f"the turn does not end with {Marker.END_OF_TURN.value}")
        return pieces
    end = pieces.index(Marker.END_OF_TURN)
    if join_pieces([piece for piece in pieces[end:] if piece is not Marker.END_OF_TURN]).strip():
        problems.append(f"the output goes on after {Marker.END_OF_TURN.value}")
    return pieces[:end]


def _take_reasoning(pieces: list[Piece], problems: list[str]) -> tuple[str, list[Piece]]:
    start = 1 if pieces and isinstance(pieces[0], str) and pieces[0].isspace() else 0
    if pieces[start : start + 1] != [Marker.THINK]:
        return "", pieces
    if Marker.THINK_END in pieces:
        end = pieces.index(Marker.THINK_END)
    else:
        problems.append(f"the reasoning does not end with {Marker.THINK_END.value}")
        end = len(pieces)
    rest = pieces[end + 1 :]
    if rest and isinstance(rest[0], str):
        rest[0] = rest[0].removeprefix(BLANK_LINE if rest[0].startswith(BLANK_LINE) else "\n")
    return _plain_text(pieces[start + 1 : end], problems).strip("\n"), rest


def _take_calls(pieces: list[Piece], problems: list[str]) -> tuple[str, list[dict[str, Any]]]:
    sections: list[list[Piece]] = [[]]
    for piece in pieces:
        if piece is Marker.CALL:
            sections.append([])
        sections[-1].append(piece)
    content = [_plain_text(sections[0], problems)]
    calls = []
    for number, section in enumerate(sections[1:], 1):
        try:
            if Marker.CALL_END not in section:
                raise ValueError(f"it does not end with {Marker.CALL_END.value}")
            end = section.index(Marker.CALL_END)
            calls.append(parse_call(_plain_text(section[1:end], problems)))
        except ValueError as error:
            problems.append(f"tool call {number}: {error}")
            content.append(join_pieces(section))
            continue
        if len(calls) == 1:
            content[-1] = content[-1].removesuffix("\n")
        if (after := _plain_text(section[end + 1 :], problems)).strip():
            problems.append(f"tool call {number}: text follows it")
            content.append(after)
    return "".join(content), calls


def parse_call(text: str) -> dict[str, Any]:
    """Raises a `ValueError` that says what is malformed."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(call, dict) or call.keys() != {"name", "arguments"}:
        raise ValueError(f'it must have the keys "name" and "arguments", but is {describe(call)}')
    name, arguments = call["name"], call["arguments"]
    if not isinstance(name, str) or not name:
        raise ValueError(f"its name is {describe(name)}")
    if not isinstance(arguments, dict):
        raise ValueError(f"its arguments must be an object, not {describe(arguments)}")
    # Python's parser accepts some things, such as NaN, that could not be rendered into the next prompt.
    to_json(name, "its name")
    to_json(arguments, "its arguments")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _plain_text(pieces: list[Piece], problems: list[str]) -> str:
    problems.extend(f"{piece.value} is out of place" for piece in pieces if isinstance(piece, Marker))
    return join_pieces(pieces)
