"""One message of a file, with its typed parts and its flags, as messages in the OpenAI shape."""

from typing import Any

from marin_sft._errors import ChatError, describe
from marin_sft._format.messages import ARGUMENT_SYNONYMS, TEXT_PART_TYPES
from marin_sft._format.weights import WEIGHT_KEYS, message_weight, truth
from marin_sft._reading.columns import KEYS, REASONING_OR_FLAG, looks_like_a_flag
from marin_sft._reading.fields import Fields, Object, decoded, listed
from marin_sft._reading.tags import take_calls, take_reasoning

_ROLE_ALIASES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "function-response", "tool_response"], "tool"),
    **dict.fromkeys(["ipython", "environment", "tool_result"], "tool"),
}
CALL_KEYS = ("tool_calls", "tool_call", "toolcalls", "function_call", "function_calls", "functioncall", "tool_uses")
_CALL_KINDS = ("tool_call", "tool_calls", "function_call", "function-call", "tool_use")
_REASONING_KINDS = ("reasoning", "thinking", "think", "reasoning_text")
_REASONING_SWITCHES = (
    *("on", "off", "true", "false", "yes", "no", "0", "1", "enabled", "disabled"),
    *("none", "auto", "minimal", "low", "medium", "high"),
)
# The value with which each of these keys marks a bad reply.
_VERDICTS = dict.fromkeys(["label", "chosen", "preferred", "desirable", "accepted", "is_chosen", "is_good"], "false")
_VERDICTS |= dict.fromkeys(["rejected", "is_rejected", "undesirable", "is_bad"], "true")


def read_message(fields: Fields) -> list[Object]:
    """More than one message, where tools' results are parts of a user's."""
    role = fields.take("role", "from")
    if not isinstance(role, str):
        raise ChatError(f'expected a "role" or "from" in {describe(fields.values)}')
    role = role_named(role)
    if fields.take("recipient") not in (None, "all", "user", "assistant"):
        raise ChatError('it calls a tool by naming a "recipient"; move the call to "tool_calls"')
    if isinstance(extras := fields.values.get("additional_kwargs"), dict) and any(map(extras.get, CALL_KEYS)):
        raise ChatError('it has calls under "additional_kwargs"; move them to "tool_calls"')
    content = fields.take("content", "value", "refusal")
    calls = [read_call(call, fields) for call in listed(fields.take(*CALL_KEYS), "tool_calls")]
    reasoning, content = read_reasoning(fields, content)
    if content is None and not calls and not reasoning:
        raise ChatError(f'there is no "content" or "value" in {describe(fields.values)}')
    # torchtune marks an assistant's call with "ipython".
    is_call = role in _CALL_KINDS or (role == "assistant" and fields.take("ipython") is True)
    message: Object = {"role": "assistant" if is_call else role, "content": "" if content is None else content}
    message |= {"reasoning_content": reasoning, "tool_calls": calls or None, "weight": _weight(fields, message)}
    if role == "tool":
        message |= {"tool_call_id": fields.take("tool_call_id", "tool_use_id"), "name": fields.take("name")}
    results = _sort_parts(message, fields) if isinstance(content, list) and role not in _CALL_KINDS else []
    if is_call and not message["tool_calls"]:
        _read_as_calls(message, fields)
    elif role == "assistant" and fields.take("channel") == "analysis" and not reasoning:
        message |= {"content": "", "reasoning_content": text_of(message["content"])}
    messages = results if results and not message["content"] else [*results, message]
    return [{key: value for key, value in each.items() if value is not None} for each in messages]


def read_reasoning(fields: Fields, reply: Any) -> tuple[Any, Any]:
    """The reasoning that is under a key, and the reply without its own copy of it. A switch is not reasoning."""
    loose = {key: fields.take(key) for key in REASONING_OR_FLAG if key in fields.values}
    texts = [key for key, value in loose.items() if value and str(value).strip().lower() not in _REASONING_SWITCHES]
    reasoning = fields.take(*KEYS["reasoning"], *texts)
    if not texts:
        return reasoning, reply
    remedy = 'name the "reasoning" with `columns`, or set it to None' if fields.kind == "row" else "keep one"
    if fields.kind == "row" and looks_like_a_flag(reasoning):
        raise ChatError(f'"{texts[0]}" is {describe(reasoning)}, which may be a flag; {remedy}')
    if not isinstance(reply, str) or (block := take_reasoning(reply)) is None:
        return reasoning, reply
    if block[0].strip() not in ("", str(reasoning).strip()):
        raise ChatError(f'the reply opens with reasoning that differs from "{texts[0]}"; {remedy}')
    return reasoning, block[1]


def role_named(speaker: str) -> str:
    speaker = speaker.strip().lower()
    return _ROLE_ALIASES.get(speaker, speaker)


def read_call(value: object, parent: Fields) -> Object:
    """As it was written, but with its arguments under "arguments"."""
    call = decoded(value, "a tool call")
    outer = parent.child(call, "call")
    nested = outer.take("function")
    fields = parent.child(nested, "call") if nested else outer
    outer.mark_read(["id", "type", "index"])
    arguments = fields.take("arguments")
    if arguments is None:
        arguments = fields.take(*ARGUMENT_SYNONYMS)
    # Servers log a call without arguments as an empty string, which would not be JSON.
    function = {"name": fields.take("name"), "arguments": {} if arguments == "" else arguments}
    function = {key: field for key, field in function.items() if field is not None}
    return {**call, "function": {**nested, **function}} if nested else {**call, **function}


def text_of(content: Any) -> str | None:
    """Content that is only text, as one string."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) and parts is content else part for part in parts]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None  # type: ignore[arg-type]


def is_rejected(fields: Fields) -> bool:
    """KTO's data sets mark a bad reply with a false label. Any other label is a category, and is ignored."""
    if "kto_tag" in fields.values:
        return not truth("kto_tag", fields.take("kto_tag"))
    label = str(fields.values.get("label")).strip().lower()
    if label in ("0", "0.0", "-1", "bad", "rejected", "undesirable"):
        raise ChatError(f'"label" is {label}, which may mark a bad reply; write true or false, or rename the key')
    said = {key: str(value).strip().lower() for key, value in fields.values.items() if _is_verdict(key, value)}
    fields.mark_read(said)
    return any(word == _VERDICTS[key] for key, word in said.items())


def _is_verdict(key: str, value: object) -> bool:
    return key in _VERDICTS and isinstance(value, bool | str) and str(value).strip().lower() in ("true", "false")


def _weight(fields: Fields, message: Object) -> float | None:
    fields.mark_read(WEIGHT_KEYS)
    weight = message_weight(fields.values, message["content"], float(message["role"] == "assistant"))
    return 0.0 if is_rejected(fields) else weight


def _sort_parts(message: Object, parent: Fields) -> list[Object]:
    """Moves reasoning and calls to their own keys, leaves text as the content, and returns tools' results."""
    texts: list[Any] = []
    thoughts, calls, results = [], [], []
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str):
            texts.append(part)
        elif kind in _CALL_KINDS:
            calls += _calls_in_part(part, parent)
        elif kind in ("tool_result", "tool_response"):
            results.append(_result(parent.child(part, "part")))
        elif kind in _REASONING_KINDS or (kind in TEXT_PART_TYPES and isinstance(part, dict) and part.get("thought")):
            thoughts.append(_part_text(parent.child(part, "part")))
        elif kind in (*TEXT_PART_TYPES, "refusal"):
            texts.append({"type": "text", "text": _part_text(parent.child(part, "part"))})
        else:
            raise ChatError(f"the content has a part of type {describe(kind)}, for which the format has no place")
    if thoughts:
        message["reasoning_content"] = _only("reasoning", message["reasoning_content"], "\n\n".join(thoughts))
    if calls:
        message["tool_calls"] = _only("tool calls", message["tool_calls"], calls)
    if results and message["role"] == "assistant":
        raise ChatError("it holds a tool's result, which would be trained on; move that to a message of the role tool")
    message["content"] = texts or ""
    return results


def _only(what: str, under_key: Any, in_parts: Any) -> Any:
    if under_key and under_key != in_parts:
        raise ChatError(f"it has {what} both in its content and under a key, and they differ; keep one")
    return in_parts


def _part_text(part: Fields) -> str:
    part.mark_read(["type", "thought", *WEIGHT_KEYS])
    if is_rejected(part):
        raise ChatError('a part of it has a false "label", and a turn is trained whole; give the message a "weight"')
    text = text_of(part.take("text", "value", "content", "thinking", "reasoning", "refusal"))
    if text is None:
        raise ChatError(f"the content has a part without text: {describe(part.values)}")
    return text


def _calls_in_part(part: Object, parent: Fields) -> list[Object]:
    bare = {key: value for key, value in part.items() if key != "type" and key not in WEIGHT_KEYS}
    wrapper = next((key for key in ("value", "content", "tool_call") if key in bare), None)
    return [read_call(call, parent) for call in listed(bare[wrapper] if wrapper else bare, "a tool call")]


def _result(part: Fields) -> Object:
    part.mark_read(["type"])
    content = part.take("content", "value", "text", "output", "result")
    id_ = part.take("tool_use_id", "tool_call_id")
    return {"role": "tool", "content": "" if content is None else content, "tool_call_id": id_}


def _read_as_calls(message: Object, parent: Fields) -> None:
    """For a message whose whole content is calls: as JSON or in tags, perhaps after reasoning."""
    content, text = message["content"], ""
    if (written := text_of(content)) is not None:
        if split := take_reasoning(written):
            message["reasoning_content"], written = split
        before, tagged = take_calls(written, is_answered=False)
        content, text = (tagged, before) if tagged else (written, "")
    message |= {"content": text, "tool_calls": [read_call(call, parent) for call in listed(content, "the call")]}
    if not message["tool_calls"]:
        raise ChatError("it is marked as a tool call, but holds none")
