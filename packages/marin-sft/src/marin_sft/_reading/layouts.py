"""Reads a row in the OpenAI, ShareGPT or Alpaca layout as messages and tools in the OpenAI shape."""

from itertools import groupby
from typing import Any

from marin_sft._errors import ChatError
from marin_sft._format.messages import as_list, describe
from marin_sft._reading.records import parse_json

Object = dict[str, Any]

_ROLE_ALIASES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}


def read_row(value: object) -> tuple[list[Object], list[Object] | None]:
    row = _fields(value)
    if (turns := _one_of(row, "messages", "conversations", "conversation")) is not None:
        messages = []
        for number, turn in enumerate(_list(turns, "messages"), 1):
            try:
                messages.append(_message(turn))
            except ChatError as error:
                raise ChatError(f"message {number}: {error}") from None
        messages = _with_results_in_call_order(messages)
    elif "instruction" in row:
        messages = _alpaca(row)
    else:
        raise ChatError(
            'expected a row with "messages" (OpenAI), "conversations" (ShareGPT) or "instruction" (Alpaca), '
            f"not {describe(value)}"
        )
    if (system := _one_of(row, "system", "system_prompt")) and messages:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise ChatError('the row has both a "system" field and a different system message; keep one')
    options = _fields(_decoded(row.get("chat_template_kwargs"), "chat_template_kwargs") or {})
    tools = [_decoded(tool, "a tool") for tool in _list(_one_of(options | row, "tools", "functions"), "tools")]
    return messages, tools or None


def _message(value: object) -> Object:
    fields = _fields(value)
    role = _one_of(fields, "role", "from")
    if not isinstance(role, str):
        raise ChatError(f'expected a "role" or "from" in {describe(value)}')
    role = role.strip().lower()
    content = _one_of(fields, "content", "value", "refusal")
    calls = _one_of(fields, "tool_calls", "function_call")
    if role in ("function_call", "tool_call") and not calls:
        role, content, calls = "assistant", None, content
    calls = list(map(_call, _list(calls, "tool_calls")))
    reasoning = _one_of(fields, "reasoning_content", "reasoning", "thinking")
    if content is None and not calls and not reasoning:
        raise ChatError(f'there is no "content" or "value" in {describe(value)}')
    optional = {"reasoning_content": reasoning, "tool_calls": calls or None}
    optional |= {key: fields.get(key) for key in ("tool_call_id", "weight")}
    message = {"role": _ROLE_ALIASES.get(role, role), "content": "" if content is None else content}
    return message | {key: field for key, field in optional.items() if field is not None}


def _call(value: object) -> Any:
    call = _decoded(value, "a tool call")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    # Servers log a call without arguments so, and written as it is, it would not be JSON.
    if isinstance(function, dict) and function.get("arguments") == "":
        function["arguments"] = {}
    return call


def _with_results_in_call_order(messages: list[Object]) -> list[Object]:
    """The format has no ids, so only its position ties a result to a call."""
    ordered: list[Object] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool" and ordered:
            calls = ordered[-1].get("tool_calls", [])
            places = {str(call.get("id")): place for place, call in enumerate(calls) if isinstance(call, dict)}
            if len(places) == len(calls) and all(str(result.get("tool_call_id")) in places for result in run):
                run.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += run
    return ordered


def _alpaca(row: Object) -> list[Object]:
    reply = _one_of(row, "output", "response")
    if reply is None:
        raise ChatError(f'an Alpaca row needs an "output", but this is {describe(row)}')
    prompt = [part for part in (row["instruction"], _one_of(row, "input", "context")) if part not in (None, "")]
    if not prompt or not all(isinstance(part, str) for part in prompt):
        raise ChatError('the "instruction" and "input" must be strings, and not both empty')
    messages = []
    for exchange in [*_list(row.get("history"), "history"), ["\n\n".join(prompt), reply]]:
        if not isinstance(exchange, list) or len(exchange) != 2 or None in exchange:
            raise ChatError('each item of "history" must be a pair of a prompt and a reply')
        messages += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return messages


def _fields(value: object) -> Object:
    if not isinstance(value, dict):
        raise ChatError(f"expected a JSON object, not {describe(value)}")
    fields: Object = {}
    for key, field in value.items():
        if field is not None and fields.setdefault(str(key).strip().lower(), field) is not field:
            raise ChatError(f"the key {describe(key)} occurs twice, in different spellings; keep one")
    return fields


def _one_of(fields: Object, *keys: str) -> Any:
    """The value under whichever of these synonyms is used. An empty one gives way to another."""
    present = [key for key in keys if key in fields]
    filled = [key for key in present if fields[key] not in ("", [])] or present[:1]
    if any(fields[key] != fields[filled[0]] for key in filled[1:]):
        raise ChatError(f'"{filled[0]}" and "{filled[1]}" mean the same but hold different values; keep one')
    return fields[filled[0]] if filled else None


def _list(value: object, what: str) -> list[Any]:
    value = _decoded(value, what)
    return [value] if isinstance(value, dict) else list(as_list(value, what))


def _decoded(value: Any, what: str) -> Any:
    """Tables often hold nested data as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ChatError as error:
        raise ChatError(f"{what} is a string, and {error}") from None
