"""One conversation for each rule of the Delphi v0 format, written out in full. ⟦Brackets⟧ mark what is supervised."""

import re

from chats import assistant, call, user

FERRY = {"type": "function", "function": {"name": "ferry", "description": "Départs <daily>", "parameters": {}}}
TIDE = {"name": "tide"}
BEGIN = "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
USER = "<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
ASSISTANT = "<|start_header_id|>assistant<|end_header_id|>\n\n"
TOOLS = (
    "# Tools\n\nYou may call one or more of the following functions. Emit each call as a JSON object "
    '{"name": ..., "arguments": ...} between <|tool_call|> and <|tool_call_end|>:\n\n'
    '{"type": "function", "function": {"name": "ferry", "description": "Départs <daily>", "parameters": {}}}'
)
ASKED = f"{USER}When?<|eot_id|>{ASSISTANT}"
RULES = {"role": "system", "content": "Answer like a harbour master."}


def case(messages, marked, **options):
    supervised = re.findall("⟦(.*?)⟧", marked, re.DOTALL)
    return {"messages": messages, "options": options, "text": re.sub("[⟦⟧]", "", marked), "supervised": supervised}


def reply(message, body):
    return case([user("When?"), message], f"{BEGIN}{ASKED}⟦{body}<|eot_id|>⟧")


CASES = [
    # There is always a system turn. Every reply and its end are supervised, and no header.
    reply(assistant("At dawn."), "At dawn."),
    reply(assistant(""), ""),
    reply(assistant("At dawn.", tool_calls=[]), "At dawn."),
    case(
        [RULES, user("When?"), assistant("At dawn."), user("Where?"), assistant("Pier 2.")],
        f"{BEGIN}Answer like a harbour master.{ASKED}⟦At dawn.<|eot_id|>⟧"
        f"<|start_header_id|>user<|end_header_id|>\n\nWhere?<|eot_id|>{ASSISTANT}⟦Pier 2.<|eot_id|>⟧",
    ),
    # Reasoning loses its outer newlines, vanishes if it is empty, and stays in earlier turns.
    reply(
        assistant("Six.", reasoning_content="\nSee the log.\n\n"),
        "<|start_think|>\nSee the log.\n<|end_think|>\n\nSix.",
    ),
    reply(
        assistant("<think>\nSee the log.\n</think>\n\n\nSix."), "<|start_think|>\nSee the log.\n<|end_think|>\n\nSix."
    ),
    reply(assistant("See the log.\n</think>\nSix."), "<|start_think|>\nSee the log.\n<|end_think|>\n\nSix."),
    reply(assistant("<think>\n</think>\nSix."), "Six."),
    case(
        [user("When?"), assistant("Six.", reasoning_content="Low water."), user("Sure?"), assistant("Yes.")],
        f"{BEGIN}{ASKED}⟦<|start_think|>\nLow water.\n<|end_think|>\n\nSix.<|eot_id|>⟧"
        f"<|start_header_id|>user<|end_header_id|>\n\nSure?<|eot_id|>{ASSISTANT}⟦Yes.<|eot_id|>⟧",
    ),
    # JSON keeps its order and its characters, and arguments that are a string keep their spacing.
    reply(
        assistant("", tool_calls=[call("ferry", '{"to":"Skye"}')]),
        '\n<|tool_call|>\n{"name": "ferry", "arguments": {"to":"Skye"}}\n<|tool_call_end|>',
    ),
    case(
        [
            user("When?"),
            assistant("", tool_calls=[call("ferry", {})]),
            {"role": "tool", "content": "9:15"},
            assistant("Soon."),
        ],
        f'{BEGIN}{TOOLS}{ASKED}⟦\n<|tool_call|>\n{{"name": "ferry", "arguments": {{}}}}\n<|tool_call_end|><|eot_id|>⟧'
        "<|start_header_id|>tool<|end_header_id|>\n\n<|tool_result|>\n9:15\n<|tool_result_end|><|eot_id|>"
        f"{ASSISTANT}⟦Soon.<|eot_id|>⟧",
        tools=[FERRY],
    ),
    case(
        [
            RULES,
            user("When?"),
            assistant("Wait.", tool_calls=[call("ferry", {"to": "Æbelø", "at": "<9"}), call("tide", {})]),
        ],
        f'{BEGIN}Answer like a harbour master.\n\n{TOOLS}\n{{"name": "tide"}}{ASKED}⟦Wait.'
        '\n<|tool_call|>\n{"name": "ferry", "arguments": {"to": "Æbelø", "at": "<9"}}\n<|tool_call_end|>'
        '\n<|tool_call|>\n{"name": "tide", "arguments": {}}\n<|tool_call_end|><|eot_id|>⟧',
        tools=[FERRY, TIDE],
    ),
    # Only turning thinking off adds to the generation prompt.
    case([user("When?")], f"{BEGIN}{ASKED}", add_generation_prompt=True),
    case([user("When?")], f"{BEGIN}{ASKED}", add_generation_prompt=True, enable_thinking=True),
    case(
        [user("When?")],
        f"{BEGIN}{ASKED}<|start_think|>\n\n<|end_think|>\n\n",
        add_generation_prompt=True,
        enable_thinking=False,
    ),
]
