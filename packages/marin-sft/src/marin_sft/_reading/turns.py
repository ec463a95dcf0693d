"""A file's messages as the format's turns: tags are read, a split turn is joined, and results follow their calls."""

from itertools import groupby
from typing import Any

from marin_sft._errors import ChatError
from marin_sft._format.messages import split_reasoning
from marin_sft._reading.content import read_call, read_message, text_of
from marin_sft._reading.fields import Fields, Object, listed
from marin_sft._reading.tags import take_calls, take_reasoning, take_results


def read_turns(values: list[Any], row: Fields) -> tuple[list[Object], list[Any]]:
    """The turns, and the tools that the messages themselves offer."""
    numbered: list[tuple[int, Object]] = []
    turns: list[Object] = []
    tools: list[Any] = []
    number = 0
    try:
        for number, value in enumerate(values, 1):
            fields = row.child(value, "message")
            tools += listed(fields.take("tools", "functions"), "tools")
            numbered += [(number, part) for message in read_message(fields) for part in _untagged_results(message)]
        for index, (number, message) in enumerate(numbered, 1):  # noqa: B007
            if message["role"] == "assistant":
                _read_tags(message, index < len(numbered) and numbered[index][1]["role"] == "tool", row)
            if turns and _continues(turns[-1], message):
                _join(turns[-1], message)
            else:
                turns.append(message)
    except ChatError as error:
        raise ChatError(f"message {number}: {error}") from None
    return _with_results_in_call_order(turns), tools


def _untagged_results(message: Object) -> list[Object]:
    """Hermes wraps each result in tags, and Qwen's format also gives it the role of the user."""
    if message["role"] not in ("user", "tool") or not (results := take_results(text_of(message["content"]) or "")):
        return [message]
    return [{**message, "role": "tool", "content": result} for result in results]


def _read_tags(message: Object, is_answered: bool, row: Fields) -> None:
    """A message that rendering would read rightly is left as it was written."""
    text, given = text_of(message["content"]), message.get("reasoning_content")
    if not text:
        return
    as_rendered = split_reasoning(text) if given is None else (given, text)
    reasoning, reply = (None if given else take_reasoning(text)) or as_rendered
    reply, tagged = take_calls(reply, is_answered and "tool_calls" not in message)
    if tagged:
        calls = [read_call(call, row) for call in tagged]
        if list(map(_name, message.setdefault("tool_calls", calls))) != list(map(_name, calls)):
            raise ChatError('it has tool calls both in its text and under "tool_calls", and they differ; keep one')
    if (reasoning, reply) != as_rendered:
        message["content"] = reply
        if reasoning or split_reasoning(reply) != ("", reply):
            message["reasoning_content"] = reasoning


def _continues(turn: Object, message: Object) -> bool:
    """Some tools write an assistant's reasoning, its text and each of its calls as a message of its own."""
    if not turn["role"] == message["role"] == "assistant" or message.get("reasoning_content"):
        return False
    only_thinks = turn.get("reasoning_content") and not turn["content"] and "tool_calls" not in turn
    return bool(only_thinks or ("tool_calls" in message and not message["content"]))


def _join(turn: Object, message: Object) -> None:
    if turn.get("weight", 1) != message.get("weight", 1):
        raise ChatError("it is one turn with the message before it, which has another weight; give both the same")
    turn["content"] = turn["content"] or message["content"]
    if "tool_calls" in message:
        turn.setdefault("tool_calls", []).extend(message["tool_calls"])


def _with_results_in_call_order(messages: list[Object]) -> list[Object]:
    """The format has no ids or names for results, so only its position ties a result to a call."""
    ordered: list[Object] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool":
            calls = ordered[-1].get("tool_calls", []) if ordered else []
            names, ids = [result.pop("name", None) for result in run], [result.get("tool_call_id") for result in run]
            places = _places([call.get("id") for call in calls], ids) or _places(list(map(_name, calls)), names)
            if places:
                run = [result for _, result in sorted(zip(places, run, strict=True), key=lambda pair: pair[0])]
        ordered += run
    return ordered


def _places(of_calls: list[Any], of_results: list[Any]) -> list[int]:
    """Which call each result answers, or nothing if these labels do not tell."""
    places = {str(label): place for place, label in enumerate(of_calls) if label is not None}
    if len(places) < len(of_calls) or not all(str(label) in places for label in of_results):
        return []
    return [places[str(label)] for label in of_results]


def _name(call: Object) -> Any:
    return (call.get("function") or call).get("name")
