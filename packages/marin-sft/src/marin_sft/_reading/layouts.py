"""Reads a row, in whichever layout it has, as messages and tools in the OpenAI shape."""

from typing import Any, NamedTuple

from marin_sft._errors import ChatError, describe
from marin_sft._format.weights import WEIGHT_KEYS, stated_weight
from marin_sft._reading.columns import CHOSEN, KEYS, UNPLACED, Columns, looks_like_a_flag, renamed
from marin_sft._reading.content import CALL_KEYS, is_rejected, read_reasoning, role_named
from marin_sft._reading.fields import Fields, Object, decoded, listed
from marin_sft._reading.turns import read_turns

_SELECTORS = (
    *("roles_to_train", "train_on_turns", "train_turns", "trainable_turns", "train_on_inputs", "train_on_input"),
    *("train_on_prompt", "mask_history", "completion_mask", "assistant_masks", "loss_masks", "loss_weights", "weights"),
)


class Row(NamedTuple):
    messages: list[Object]
    tools: list[Object] | None
    ignored: list[str]
    keys: set[str]


def read_row(value: object, columns: Columns) -> Row:
    row = Fields(value)
    keys = set(row.values)
    if columns:
        row.values = renamed(row.values, columns)
    # OpenAI's preference rows have the messages and tools one level down.
    if isinstance(request := row.values.get("input"), dict) and "messages" in request and "messages" not in row.values:
        row = Fields(request | {key: field for key, field in row.values.items() if key != "input"})
    context, trained = _messages(row)
    messages, tools_in_messages = read_turns([*map(_as_context, context), *trained], row)
    if (system := row.take(*KEYS["system"])) and messages:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise ChatError('the row has both a "system" field and a different system message; keep one')
    if (scale := _weight(row)) != 1:
        for message in messages:
            if weight := message.get("weight", message["role"] == "assistant"):
                message["weight"] = weight * scale
    options = row.child(decoded(row.take("chat_template_kwargs"), "chat_template_kwargs") or {}, "template")
    offered = row.take(*KEYS["tools"]) or options.take(*KEYS["tools"])
    tools = [decoded(tool, "a tool") for tool in listed(offered, "tools")]
    tools += [tool for tool in tools_in_messages if tool not in tools]
    return Row(messages, tools or None, row.unread(), keys)


def _messages(row: Fields) -> tuple[list[Any], list[Any]]:
    """The messages that only lead up to a completion, and the rest."""
    turns, chosen = row.take(*KEYS["messages"]), _chosen(row)
    if turns is not None:
        turns = listed(turns, "messages")
        if calls := [key for key in CALL_KEYS if row.values.get(key)]:
            raise ChatError(f'"{calls[0]}" is beside the messages; move it into the message that makes the calls')
        if chosen is not None:
            return _prompt_and_completion(turns, _as_messages(chosen, row))
        if not _ends_in_a_reply(turns) and (reply := _reply(row)) is not None:
            return turns, _as_messages(reply, row)
        return [], turns
    is_whole_chat = _is_messages(chosen) and _speaker(chosen[0]) != "assistant"
    if is_whole_chat and not _is_messages(row.values.get("prompt")):
        return [], chosen
    prompt, reply = _prompt(row), _reply(row) if chosen is None else chosen
    if reply is None and not any(row.values.get(key) for key in CALL_KEYS):
        raise ChatError(f'a prompt needs an "output", or a reply that `columns` names, in {describe(row.values)}')
    if _is_messages(prompt):
        return _prompt_and_completion(prompt, _as_messages(reply, row))
    return [], [*_history(row), {"role": "user", "content": prompt}, *_as_messages(reply, row)]


def _prompt(row: Fields) -> Any:
    """A list of messages, or the prompt's text and then its input."""
    prompt = row.take(*KEYS["prompt"])
    parts = [row.take("input"), row.take("context")] if prompt is None else [prompt, row.take(*KEYS["input"])]
    if parts[0] is None:
        raise ChatError(
            'expected "messages" (OpenAI), "conversations" (ShareGPT), "instruction" (Alpaca) or "prompt", not '
            f"{describe(row.values)}; `columns` can name other keys"
        )
    if _is_messages(parts[0]) and not parts[1]:
        return parts[0]
    if unplaced := [key for key in UNPLACED if row.values.get(key)]:
        raise ChatError(f'"{unplaced[0]}" may belong in the prompt; with `columns`, make it or None the "input"')
    parts = [part for part in parts if part not in (None, "")]
    if not parts or not all(isinstance(part, str) for part in parts):
        raise ChatError('the "instruction" or "prompt", and any "input", must be strings, and not both empty')
    return "\n\n".join(parts)


def _reply(row: Fields) -> Any:
    """Beside a full reply, an "answer" is only its final result."""
    reply = row.take(*KEYS["reply"])
    return row.take("answer") if reply is None else reply


def _chosen(row: Fields) -> Any:
    """The better reply of a preference pair. The same keys may only hold a verdict, or name one of several replies."""
    chosen = None if isinstance(row.values.get("chosen"), bool) else row.take(*CHOSEN)
    if not looks_like_a_flag(chosen):
        return chosen
    word = str(chosen).strip().lower()
    is_pair = any("rejected" in key for key in row.values)
    has_other_replies = any(key in (word, *KEYS["reply"]) or key.endswith(f"_{word}") for key in row.values)
    if is_pair and not has_other_replies:
        # Otherwise a reply such as "False" would be taken for a verdict.
        row.values = {key: value for key, value in row.values.items() if key not in ("chosen", "rejected")}
        return chosen
    if word in ("true", "false"):
        return None
    raise ChatError(f'the chosen reply is {describe(chosen)}, which may be a flag; name the "reply" with `columns`')


def _prompt_and_completion(prompt: list[Any], completion: list[Any]) -> tuple[list[Any], list[Any]]:
    """Preference data often repeats the prompt, or the whole conversation, in its chosen completion."""
    if completion[: len(prompt)] == prompt or prompt[-len(completion) :] == completion:
        return [], max(prompt, completion, key=len)
    if _ends_in_a_reply(prompt):
        raise ChatError("its messages end in a reply, and it has another as its completion or chosen reply; keep one")
    return prompt, completion


def _as_messages(reply: Any, row: Fields) -> list[Any]:
    if _is_messages([reply]):
        return [reply]
    if _is_messages(reply):
        return list(reply)
    if isinstance(reply, list) and len(reply) > 1 and all(isinstance(item, str) for item in reply):
        raise ChatError('the reply is a list of replies; give one, or name a pair "chosen" and "rejected"')
    reasoning, reply = read_reasoning(row, reply)
    return [{"role": "assistant", "content": reply, "reasoning_content": reasoning, "tool_calls": row.take(*CALL_KEYS)}]


def _history(row: Fields) -> list[Object]:
    messages = []
    for exchange in listed(row.take("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2 or None in exchange:
            raise ChatError('each item of "history" must be a pair of a prompt and a reply')
        messages += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return messages


def _weight(row: Fields) -> float:
    """What the row as a whole says of being trained on."""
    labels = row.values.get("labels")
    per_token = ["labels"] if isinstance(labels, list) and any(isinstance(label, int) for label in labels) else []
    if selectors := per_token + [key for key in _SELECTORS if row.values.get(key, False) is not False]:
        raise ChatError(f'"{selectors[0]}" may say what is trained, and is not read; use a "weight" on each message')
    flags = {key: value for key, value in row.values.items() if key in WEIGHT_KEYS}
    # NeMo's rows name the role that is not trained. A number under "loss" is a measured loss, and not a switch.
    if str(flags.get("mask")).lower() in ("user", "human"):
        del flags["mask"]
    if isinstance(flags.get("loss"), float):
        del flags["loss"]
    row.mark_read(flags)
    weight = stated_weight(flags)
    return 0 if is_rejected(row) else 1 if weight is None else weight


def _as_context(message: Any) -> Any:
    """As in TRL, a reply inside the prompt is not trained on, unless it says so itself."""
    if isinstance(message, dict) and _speaker(message) not in ("user", "system", "tool"):
        return message if stated_weight(message) is not None else {**message, "weight": 0}
    return message


def _is_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(_speaker(item) for item in value)


def _ends_in_a_reply(messages: list[Any]) -> bool:
    return bool(messages) and _speaker(messages[-1]) == "assistant"


def _speaker(message: object) -> str:
    fields = {str(key).strip().lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
    return role_named(str(fields.get("role") or fields.get("from") or ""))
