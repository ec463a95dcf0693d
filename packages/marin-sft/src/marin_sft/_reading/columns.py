"""What each key of a row means: by its name, or as the user's `columns` say."""

import re
from collections.abc import Mapping

from marin_sft._errors import ChatError, describe
from marin_sft._reading.fields import Object

Columns = Mapping[str, str | None]

# The keys that common layouts have for each meaning.
KEYS = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "prompt": ("instruction", "prompt", "question", "query"),
    "input": ("context", "input"),
    "reply": ("output", "response", "completion"),
    "reasoning": ("reasoning_content", "reasoningcontent", "tool_plan"),
}
# These hold a text in some data sets, and a flag in others.
REASONING_OR_FLAG = ("reasoning", "thinking")
CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output")
# These may belong to the prompt, but no common layout says where.
UNPLACED = ("passage", "paragraph", "document", "article", "choices", "options")
_RIVALS = {"prompt": KEYS["messages"], "reply": (*CHOSEN, "answer"), "reasoning": REASONING_OR_FLAG}


def checked_columns(columns: Columns) -> Columns:
    if unknown := [meaning for meaning in columns if meaning not in KEYS]:
        raise ChatError(f"`columns` has {describe(unknown[0])}, which is none of {', '.join(KEYS)}.")
    return {meaning: key.strip().lower() if key else None for meaning, key in columns.items()}


def renamed(row: Object, columns: Columns) -> Object:
    """Each key that `columns` names gets the usual name for its meaning. Other keys of that meaning are removed."""
    replaced = {key for meaning in columns for key in (*KEYS[meaning], *_RIVALS.get(meaning, ()))}
    if columns.get("input", "") is None:
        replaced.update(UNPLACED)
    if str(row.get("chosen")).lower() in ("true", "false"):
        replaced.discard("chosen")  # It says whether the reply is trained.
    kept = {key: value for key, value in row.items() if key not in replaced and key not in columns.values()}
    return kept | {KEYS[meaning][0]: row[key] for meaning, key in columns.items() if key is not None and key in row}


def looks_like_a_flag(value: object) -> bool:
    """A truth value, a number, or one bare word."""
    return isinstance(value, str | int | float) and bool(re.fullmatch(r"\s*[\w-]{1,30}\s*", str(value), re.ASCII))
