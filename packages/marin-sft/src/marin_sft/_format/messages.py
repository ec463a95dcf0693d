"""Checks messages in the OpenAI shape, and reduces each to what the format writes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin_sft._errors import ChatError, describe
from marin_sft._format.markers import Marker
from marin_sft._format.weights import message_weight

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

ROLES = ("system", "user", "assistant", "tool")
MAX_NESTING = 64
MAX_CHARACTERS = 2**25
ARGUMENT_SYNONYMS = ("parameters", "args", "input", "params", "kwargs")
TEXT_PART_TYPES = (None, "text", "input_text", "output_text")
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode


@dataclass(frozen=True, slots=True)
class Turn:
    """A checked message. Each call is one JSON object, already written out."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[str, ...] = ()
    weight: float | None = None


def check_conversation(messages: Sequence[Message], tools: Sequence[Tool] | None) -> tuple[list[Turn], list[str]]:
    """The turns, and each tool as a line of JSON."""
    tool_lines = [_tool_line(tool, number) for number, tool in enumerate(as_list(tools, "tools"), 1)]
    size = sum(map(len, tool_lines))
    turns = []
    for number, message in enumerate(as_list(messages, "messages"), 1):
        try:
            turn = _turn(message, is_first=number == 1)
        except ChatError as error:
            raise ChatError(f"message {number}: {error}") from None
        turns.append(turn)
        size += len(turn.role) + len(turn.content) + len(turn.reasoning) + sum(map(len, turn.calls))
        if size > MAX_CHARACTERS:
            raise ChatError(f"the conversation is longer than the limit of {MAX_CHARACTERS:,} characters")
    if not turns:
        raise ChatError("the conversation has no messages")
    return turns, tool_lines


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that is written inside an assistant's content, and the reply that follows it."""
    if content.lstrip().startswith(Marker.THINK.value) and Marker.THINK_END.value in content:
        opening, closing = Marker.THINK.value, Marker.THINK_END.value
    elif "</think>" in content and _is_reasoning(content.partition("</think>")[0]):
        opening, closing = "<think>", "</think>"
    else:
        return "", content
    reasoning, _, reply = content.partition(closing)
    return reasoning.split(opening, 1)[-1], reply.lstrip("\n")


def _is_reasoning(before: str) -> bool:
    """Whether the text before a closing tag is reasoning, and not the start of a reply that mentions the tag.

    Some servers put the opening tag in the prompt, so it may be missing. The template has the same rule.
    """
    if "<think>" in before:
        return before.lstrip().startswith("<think>")
    in_code = before.count("`") % 2 == 1
    in_a_sentence = before.endswith(" ") and before[-2:-1] not in ".!?\n "
    return not (in_code or in_a_sentence or before.endswith(('"', "'", "(", "“", "‘", "**")))


def to_json(value: object, what: str) -> str:
    _check_nesting(value, what, MAX_NESTING)
    try:
        return _unicode(_encode_json(value), what)
    except ChatError:
        raise
    except (TypeError, ValueError) as error:
        raise ChatError(f"{what} cannot be written as JSON: {error}") from None


def as_list(value: object, what: str) -> Sequence[Any]:
    if value is None:
        return ()
    if not isinstance(value, list | tuple):
        raise ChatError(f"{what} must be a list, not {describe(value)}")
    return value


def _turn(message: object, is_first: bool) -> Turn:
    if not isinstance(message, Mapping):
        raise ChatError(f'expected an object with "role" and "content", not {describe(message)}')
    role, content, reasoning = message.get("role"), message.get("content"), message.get("reasoning_content")
    calls = as_list(message.get("tool_calls"), "tool_calls")
    if role not in ROLES:
        raise ChatError(f"the role is {describe(role)}; it must be system, user, assistant or tool")
    if role == "system" and not is_first:
        raise ChatError("only the first message may be a system message; move it there, or give it the user role")
    if "content" not in message and not calls and not reasoning:
        raise ChatError(f'there is no "content" in {describe(message)}')
    text = to_json(content, "the content") if role == "tool" and isinstance(content, dict) else _text(content)
    weight = message_weight(message, content, float(role == "assistant"))
    if role != "assistant":
        if calls or reasoning:
            raise ChatError(f"a {role} message cannot hold tool calls or reasoning; only an assistant's can")
        return Turn(role, text, weight=weight)
    if reasoning is None:
        reasoning, text = split_reasoning(text)
    elif not isinstance(reasoning, str):
        raise ChatError(f"reasoning_content must be a string, not {describe(reasoning)}")
    return Turn(role, text, _unicode(reasoning, "the reasoning").strip("\n"), tuple(map(_call_json, calls)), weight)


def _text(content: object) -> str:
    if isinstance(content, list | tuple):
        content = "".join(map(_part_text, content))
    elif content is None:
        return ""
    if not isinstance(content, str):
        raise ChatError(f"the content must be a string or a list of text parts, not {describe(content)}")
    return _unicode(content, "the content")


def _part_text(part: object) -> str:
    if isinstance(part, Mapping):
        if part.get("type") not in TEXT_PART_TYPES:
            raise ChatError(f"the content has a part of type {describe(part['type'])}, and the format holds only text")
        text = part.get("text")
    else:
        text = part
    if not isinstance(text, str):
        raise ChatError(f"the content has a part without text: {describe(part)}")
    return text


def _call_json(call: object) -> str:
    function = (call.get("function") or call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ChatError(f'a tool call needs a "name" that is text and not empty, but this is {describe(function)}')
    arguments = function.get("arguments")
    if arguments is None and (misnamed := [key for key in ARGUMENT_SYNONYMS if function.get(key) is not None]):
        raise ChatError(f'a tool call has "{misnamed[0]}"; rename them to "arguments"')
    if isinstance(arguments, str):
        written = _unicode(arguments, "the arguments")
    else:
        written = to_json({} if arguments is None else arguments, "the arguments")
    return f'{{"name": {to_json(function["name"], "the name of a call")}, "arguments": {written}}}'


def _tool_line(tool: object, number: int) -> str:
    if not isinstance(tool, dict):
        raise ChatError(f"tool {number} must be an object that holds its JSON schema, not {describe(tool)}")
    return to_json(tool, f"tool {number}")


def _unicode(text: str, what: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ChatError(f"there is half of a surrogate pair, {text[error.start]!a}, in {what}") from None
    return text


def _check_nesting(value: object, what: str, levels_left: int) -> None:
    if isinstance(value, dict | list | tuple):
        if not levels_left:
            raise ChatError(f"the limit of {MAX_NESTING} levels of nesting is exceeded in {what}")
        for child in value.values() if isinstance(value, dict) else value:
            if not isinstance(child, str):
                _check_nesting(child, what, levels_left - 1)
