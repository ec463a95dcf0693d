"""Reasoning, calls and results that are written inside a message's text, in the tags of some chat format."""

import ast
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from marin_sft._errors import ChatError
from marin_sft._format.markers import Marker

_REASONING = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")},
    **{f"<{name}>": f"</{name}>" for name in ("scratchpad", "scratch_pad")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    Marker.THINK.value: Marker.THINK_END.value,
}
_SOLUTION = re.compile(r"<\|begin_of_solution\|>(.*)<\|end_of_solution\|>\s*", re.DOTALL)
_CALL_NAMES = "tool_calls?|toolcall|tool_use|function_calls?|functioncall|seed:tool_call"
_CALL = re.compile(
    rf"<(?:{_CALL_NAMES})>|<\|(?:tool_call|python_tag)\|>|<function=(?P<name>[\w.-]+)>"
    r"|\[TOOL_CALLS\](?:(?P<mistral_name>[\w.-]+)\[ARGS\])?"
    # The calls that these open are not JSON, so they are only recognised, to be refused.
    r"|<｜tool▁calls▁begin｜>|<\|tool_calls_section_begin\|>|<\|START_ACTION\|>",
    re.IGNORECASE,
)
_CALL_END = re.compile(
    rf"</(?:{_CALL_NAMES}|function)>|<\|(?:tool_call_end|/tool_call|eom_id|endoftext)\|>", re.IGNORECASE
)
_RESULTS = {
    **{f"<{name}>": f"</{name}>" for name in ("tool_response", "tool_result", "function_response", "function_results")},
    "[TOOL_RESULTS]": "[/TOOL_RESULTS]",
    Marker.RESULT.value: Marker.RESULT_END.value,
}
# No reasoning starts so, while a sentence about the tag does.
_TALKED_OF = re.compile(r" (and|or|is (an?|the|used)|tags?|blocks?|tokens?|opens|starts|marks)\b")
_CODE = re.compile(r"```.*?```|~~~.*?~~~|`[^`\n]+`", re.DOTALL)
_SPACE = re.compile(r"\s*")
_GLAIVE_CALL = re.compile(r"""\{"name": "([^"]+)", "arguments": '(\{.*\})'\}""", re.DOTALL)
_LONGEST_LITERAL = 2**20
_MOST_TAGS_TRIED = 100  # A reply that mentions more is about tags, and each try may read all that follows.
_DECODER = json.JSONDecoder(strict=False)


def take_reasoning(text: str) -> tuple[str, str] | None:
    """The reasoning and the reply, if the text opens with a block of reasoning."""
    bare = text.lstrip()
    opening = next((tag for tag in _REASONING if bare.startswith(tag)), None)
    if opening is None or _REASONING[opening] not in bare:
        return None
    if _TALKED_OF.match(bare, len(opening)):
        return "", text
    closing = re.escape(_REASONING[opening])
    end = re.search(f"(?<!`){closing}|{closing}(?!`)", bare)
    if end is None:
        return None
    reply = bare[end.end() :].lstrip("\n")
    if solution := _SOLUTION.fullmatch(reply):
        reply = solution[1].strip("\n")
    return bare[len(opening) : end.start()], reply


def take_calls(text: str, is_answered: bool) -> tuple[str, list[Any]]:
    """The text before the calls that end it, and those calls. A tag in code or in a sentence is only mentioned.

    `is_answered` says that a tool's result comes next, so that a tag outside code must be a call.
    """
    if text.lstrip().startswith("<|channel|>"):
        raise ChatError('it is written in Harmony\'s channels; move its parts to "reasoning_content" and "tool_calls"')
    if is_answered and (calls := _untagged_calls(text.strip())):
        return "", calls
    tried_to, ends_in_a_tag = 0, text.rstrip().endswith(">")
    for opening in islice(_outside_code(_CALL, text), _MOST_TAGS_TRIED):
        start = opening.start()
        if start < tried_to:
            continue
        calls, tried_to = _run_of_calls(text, opening)
        if calls and tried_to == len(text):
            return text[:start].rstrip(), calls
        starts_a_line = start == 0 or text[start - 1] == "\n"
        has_a_body = text.startswith(("{", "[", "<"), _after_space(text, opening.end()))
        looks_meant = starts_a_line and has_a_body and (start == 0 or ends_in_a_tag)
        if looks_meant or (is_answered and (calls or starts_a_line)):
            raise ChatError(
                f'a call in {opening[0]} is not a JSON object with a "name" and "arguments", or text follows it; '
                'move it to "tool_calls"'
            )
    return text, []


def take_results(text: str) -> list[str]:
    """The results, if the text is nothing but tagged results."""
    bare = text.strip()
    opening = next((tag for tag in _RESULTS if bare.startswith(tag)), None)
    if opening is None or not bare.endswith(closing := _RESULTS[opening]):
        return []
    inner = bare[len(opening) : -len(closing)]
    return [result.strip("\n") for result in re.split(rf"{re.escape(closing)}\s*{re.escape(opening)}", inner)]


def _untagged_calls(text: str) -> list[Any]:
    """Llama 3 writes a call as JSON alone."""
    value, end = _value(text, 0)
    calls = value if isinstance(value, list) else [value]
    return calls if end == len(text) and all(map(_is_call, calls)) else []


def _outside_code(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    if not pattern.search(text):
        return
    start = 0
    for code in _CODE.finditer(text):
        yield from pattern.finditer(text, start, code.start())
        start = code.end()
    yield from pattern.finditer(text, start)


def _run_of_calls(text: str, opening: re.Match[str] | None) -> tuple[list[Any], int]:
    """The calls that follow one another from `opening`, and where they stop."""
    calls: list[Any] = []
    position = 0
    while opening:
        value, end = _value(text, _after_space(text, opening.end()))
        name = opening["name"] or opening["mistral_name"]
        found = [{"name": name, "arguments": value}] if name else value if isinstance(value, list) else [value]
        if value is None or not found or not all(map(_is_call, found)):
            return calls, position or opening.end()
        calls += found
        position = _after_space(text, end)
        while closing := _CALL_END.match(text, position):
            position = _after_space(text, closing.end())
        opening = _CALL.match(text, position)
    return calls, position


def _value(text: str, start: int) -> tuple[Any, int]:
    """The JSON at `start`, and its end. Hermes has Python literals too, and Glaive has JSON in single quotes."""
    if text[start : start + 1] not in ("{", "["):
        return None, start
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        closing = _CALL_END.search(text, start, start + _LONGEST_LITERAL)
    body = text[start : closing.start() if closing else start + _LONGEST_LITERAL]
    try:
        if glaive := _GLAIVE_CALL.fullmatch(body.strip()):
            return {"name": glaive[1], "arguments": json.loads(glaive[2].replace("\\'", "'"))}, start + len(body)
        return ast.literal_eval(body.strip()), start + len(body)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None, start


def _is_call(value: object) -> bool:
    return isinstance(value, dict) and ("name" in value or isinstance(value.get("function"), dict))


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
