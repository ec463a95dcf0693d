"""Rows as other tools write them."""

import io
import json

import pytest
from chats import WEATHER, assistant, call, conversations, user
from hypothesis import given
from hypothesis import strategies as st
from marin_sft import ChatError, read_conversations, render
from marin_sft._format.layout import lay_out
from marin_sft._format.markers import join_pieces

OSLO, BERN = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Bern"))
A, B = json.dumps(OSLO), json.dumps(BERN)
ASK, GOOD, BAD = user("Rain?"), assistant("Yes."), assistant("Fish.")


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


def read(*rows, **options):
    return list(read_conversations(io.BytesIO("\n".join(map(json.dumps, rows)).encode()), **options))


def rendered(row):
    (chat,) = read(row if isinstance(row, dict) else {"messages": row})
    return render(chat.messages, chat.tools)


def trained(row):
    (chat,) = read(row if isinstance(row, dict) else {"messages": row})
    spans = lay_out(chat.messages, chat.tools)
    return {join_pieces(span.pieces[:-1]): span.weight for span in spans if span.weight}


def text(value, **fields):
    return {"type": "text", "text": value, **fields}


TWO_CALLS = [
    ASK,
    assistant("Wait.", reasoning_content="Hm.", tool_calls=[OSLO, BERN]),
    result("wet"),
    result("dry"),
    GOOD,
]
WAYS_TO_CALL = {
    "anthropic": [
        assistant(
            [
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                text("Wait."),
                {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}},
                {"type": "tool_use", "id": "2", "name": "weather", "input": {"city": "Bern"}},
            ]
        ),
        user(
            [
                {"type": "tool_result", "tool_use_id": "2", "content": [text("dry")]},
                {"type": "tool_result", "tool_use_id": "1", "content": "wet"},
            ]
        ),
    ],
    "llama-factory": [
        assistant(
            [
                {"type": kind, "value": value}
                for kind, value in [("reasoning", "Hm."), ("text", "Wait."), ("tool_call", A), ("tool_call", B)]
            ]
        ),
        result([{"type": "text", "value": "wet"}]),
        result([{"type": "text", "content": "dry"}]),
    ],
    "ms-swift": [
        assistant("<think>\nHm.\n</think>\n\nWait."),
        *[{"role": "tool_call", "content": each} for each in (A, B)],
        *[{"role": "tool_response", "content": each} for each in ("wet", "dry")],
    ],
    "split": [
        assistant("Hm.", channel="analysis"),
        assistant("Wait.", channel="commentary"),
        assistant(A, ipython=True),
        assistant(None, toolCalls=[{"name": "weather", "args": {"city": "Bern"}}]),
        result("wet"),
        result("dry"),
    ],
    "hermes": [
        assistant(
            f"<scratch_pad>\nHm.\n</scratch_pad>\nWait.\n<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{BERN}\n</tool_call>\n"
        ),
        result("<tool_response>\nwet\n</tool_response>\n<tool_response>\ndry\n</tool_response>\n"),
    ],
    "qwen": [
        assistant(f"<think>Hm.</think>Wait.<tool_call>{A}</tool_call><tool_call>{B}</tool_call>", reasoning_content=""),
        user("<tool_response>\nwet\n</tool_response>\n<tool_response>\ndry\n</tool_response>"),
    ],
    "mistral": [assistant(f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS] [{A}, {B}]"), result("wet"), result("dry")],
    "llama-3": [
        assistant(
            '<thinking>Hm.</thinking>Wait.\n<function=weather>{"city": "Oslo"}</function>'
            '<|python_tag|>{"name": "weather", "parameters": {"city": "Bern"}}<|eom_id|>'
        ),
        result("wet"),
        result("dry"),
    ],
    "glaive": [
        assistant(
            """Wait. <functioncall> {"name": "weather", "arguments": '{"city": "Oslo"}'} <|endoftext|>""",
            reasoning="Hm.",
        ),
        {"from": "function_call", "value": B},
        result("wet"),
        result("dry"),
    ],
    "delphi": [
        assistant(
            "<|start_think|>\nHm.\n<|end_think|>\n\nWait."
            f"\n<|tool_call|>\n{A}\n<|tool_call_end|>\n<|tool_call|>\n{B}\n<|tool_call_end|>",
            tool_calls=[OSLO, BERN],
        ),
        result("<|tool_result|>\nwet\n<|tool_result_end|>"),
        result("dry"),
    ],
}


@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_every_way_to_write_reasoning_calls_and_results_renders_alike(way):
    assert rendered([ASK, *WAYS_TO_CALL[way], GOOD]) == render(TWO_CALLS)


def test_results_that_have_only_names_follow_their_calls():
    calling = assistant("", tool_calls=[call("f", {}), call("g", {})])
    assert rendered([calling, result("2", name="g"), result("1", name="f")]) == render(
        [calling, result("1"), result("2")]
    )


def test_tools_on_the_system_message_are_offered():
    system = {"role": "system", "content": "", "functions": json.dumps([WEATHER])}
    assert rendered([system, ASK]) == render([ASK], [WEATHER])


@pytest.mark.parametrize(
    "content",
    [
        "Hermes writes calls between <tool_call> and </tool_call>",
        f"Write <tool_call>{A}</tool_call> to call it.",
        f"Like this:\n```xml\n<tool_call>\n{A}\n</tool_call>\n```",
        f"Like this:\n<tool_call>\n{A}\n</tool_call>\nThen wait for the result.",
        "<tool_call> is the tag that opens one.",
        "Put your <thinking>notes</thinking> first.",
        "<thinking> is one such tag.",
        "<think> and </think> enclose the reasoning.",
        "<thinking> is the tag that opens it, and </thinking> closes it.",
        A,
    ],
)
def test_text_that_only_mentions_a_tag_stays_text(content):
    assert trained([ASK, assistant(content), ASK]) == {content: 1}


def test_json_alone_is_a_call_where_a_result_follows_it():
    assert rendered([assistant(A), result("wet")]) == rendered(
        [assistant(f"<tool_call>{A}</tool_call>"), result("wet")]
    )


def test_reasoning_may_mention_its_own_closing_tag():
    plain = assistant("Yes.", reasoning_content="It ends at `</think>`.")
    assert rendered([assistant("<think>It ends at `</think>`.</think>Yes.")]) == render([plain])


@pytest.mark.parametrize(
    "bad",
    [
        *[BAD | {key: False} for key in ("train", "training", "loss", "label", "chosen", "preferred")],
        BAD | {"rejected": True},
        *[BAD | {key: 0} for key in ("weight", "loss_weight", "loss_scale", "step_loss_mask")],
        BAD | {"masked": True},
        BAD | {"Train": "False"},
        assistant([text("Fish.", train=False), text(" Chips.", weight=0)]),
    ],
)
def test_a_reply_that_is_marked_as_bad_is_not_trained(bad):
    assert trained([ASK, bad, ASK, GOOD | {"train": True}]) == {"Yes.": 1}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Rain?", "completion": "Yes."},
        {"prompt": [ASK], "completion": [GOOD], "label": True},
        {"question": "Rain?", "answer": "Yes."},
        {"input": "Rain?", "output": "Yes."},
        {"messages": [ASK], "response": "Yes."},
        {"messages": [ASK, GOOD], "rejected_response": "Fish.", "mask": "User"},
        {"instruction": "Rain?", "chosen": "Yes.", "rejected": "Fish."},
        {"conversations": [ASK], "chosen": {"from": "gpt", "value": "Yes."}, "rejected": BAD},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"messages": [ASK, GOOD], "chosen": True, "train_on_inputs": False},
        {"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Rain?", "messages": [ASK, GOOD], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
    ],
)
def test_prompts_completions_and_preferences_train_the_good_reply(row):
    assert (rendered(row), trained(row)) == (render([ASK, GOOD]), {"Yes.": 1})


@pytest.mark.parametrize("key", ["reasoning", "Thinking"])
@pytest.mark.parametrize("value", ["on", "OFF", "high", True, False, 1, "Clouds, so yes."])
def test_a_switch_or_a_copy_leaves_the_replys_own_reasoning(key, value):
    reply = "<think>\nClouds, so yes.\n</think>\n\nYes."
    expected = render([ASK, assistant("Yes.", reasoning_content="Clouds, so yes.")])
    assert rendered({"input": [ASK], "output": reply, key: value}) == expected
    assert rendered([ASK, assistant(reply) | {key: value}]) == expected


def test_a_flag_is_never_trained_as_text():
    assert trained({"input": [ASK], "output": "Yes.", "reasoning": "off"}) == {"Yes.": 1}
    assert trained({"prompt": "Rain?", "completion": "Yes.", "chosen": "true"}) == {"Yes.": 1}
    assert trained({"prompt": "Rain?", "completion": "Fish.", "chosen": "False", "rejected": "True"}) == {}
    assert trained({"prompt": "Rain?", "chosen": "False", "rejected": "True"}) == {"False": 1}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"Q": "Look.\n\nRain?", "gold": "Yes."}, {"prompt": "q", "reply": "Gold"}),
        ({"instruction": "Look.", "question": "Rain?", "answer": "Yes."}, {"input": "question"}),
        ({"passage": "Look.", "question": "Rain?", "answer": "Yes."}, {"prompt": "passage", "input": "question"}),
        ({"prompt": "Look.\n\nRain?", "response": "Fish.", "completion": "Yes."}, {"reply": "completion"}),
        ({"prompt": "Look.\n\nRain?", "response_b": "Yes.", "chosen": "b", "rejected": "a"}, {"reply": "response_b"}),
        ({"prompt": "Look.\n\nRain?", "output": "Yes.", "reasoning": "deductive"}, {"reasoning": None}),
        ({"dialog": [user("Look.\n\nRain?"), GOOD]}, {"messages": "dialog"}),
    ],
)
def test_a_row_that_is_ambiguous_is_refused_until_columns_say_what_it_means(row, columns):
    with pytest.raises(ChatError, match="`columns`"):
        read(row)
    (chat,) = read(row, columns=columns)
    assert chat.messages == [user("Look.\n\nRain?"), GOOD]


def test_columns_can_say_that_one_word_is_text_and_a_misspelt_one_is_refused():
    row = {"prompt": "Rain?", "output": "Yes.", "reasoning": "Clouds"}
    assert read(row, columns={"reasoning": "reasoning"})[0].messages[1]["reasoning_content"] == "Clouds"
    with pytest.raises(ChatError, match='"thoughts", which no usable row has'):
        read(row, columns={"reasoning": "thoughts"})
    with pytest.raises(ChatError, match="none of messages"):
        read(row, columns={"replies": "output"})


def test_a_reply_inside_a_prompt_is_not_trained():
    assert trained({"prompt": [ASK, BAD, ASK], "completion": [GOOD]}) == {"Yes.": 1}


def test_what_a_row_says_applies_to_all_its_replies():
    assert trained({"messages": [ASK, BAD | {"weight": 2}, ASK, GOOD], "weight": 0.5}) == {"Fish.": 1, "Yes.": 0.5}
    assert trained({"messages": [ASK, BAD], "label": False}) == {}
    assert trained({"messages": [ASK, BAD], "chosen": False}) == trained({"messages": [ASK, BAD], "is_bad": True}) == {}
    assert trained({"instruction": "Rain?", "output": "Fish.", "kto_tag": "false"}) == {}


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ([assistant([text("Fish.", train=False), text("Yes.")])], "different weights"),
        ([GOOD | {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}], "train_detail"),
        ([GOOD | {"mask": 1}], '"mask" may say'),
        ([GOOD | {"train": "maybe"}], "true or false"),
        ([GOOD | {"weight": 0}, {"role": "tool_call", "content": A}], "another weight"),
        ([assistant("{}", recipient="functions.weather")], "recipient"),
        ([assistant("", function_calls="weather(city='Oslo')")], "not valid JSON"),
        ([assistant('<tool_call>\n{"name": "weather", "arguments": {\n</tool_call>')], "a call in <tool_call>"),
        ([assistant("Wait.\n<tool_call>\n<function=weather>\n</function>\n</tool_call>")], "a call in <tool_call>"),
        ([assistant(f"<tool_call>{A}</tool_call> Done."), result("wet")], "text follows it"),
        ([assistant(f"<tool_call>{A}</tool_call>", tool_calls=[call("f", {})])], "they differ"),
        ([user([{"type": "image", "source": "x"}])], "'image'"),
        ({"messages": [ASK, GOOD], "label": 0}, "may mark a bad reply"),
        ({"messages": [ASK, GOOD], "labels": [-100, 7]}, '"labels" may say'),
        ({"messages": [ASK, GOOD], "weights": [0, 0]}, '"weights" may say'),
        ({"messages": [ASK, GOOD], "mask_history": True}, '"mask_history" may say'),
        ([assistant("", additional_kwargs={"tool_calls": [OSLO]})], "additional_kwargs"),
        ([assistant("<|channel|>analysis<|message|>Hm.<|end|>")], "Harmony"),
        ({"messages": [ASK, BAD], "chosen": GOOD}, "keep one"),
        ({"messages": [ASK, GOOD], "tool_calls": [OSLO]}, "beside the messages"),
        ({"instruction": "Rain?", "output": ["Yes.", "Fish."]}, "list of replies"),
        ({"prompt": "Rain?", "output": "<think>Hm.</think>Yes.", "reasoning": "thinking on"}, "differs from"),
        ({"prompt": "Rain?", "output": "Yes.", "chosen": "yes"}, "may be a flag"),
    ],
)
def test_a_row_that_cannot_be_honoured_is_refused(row, complaint):
    with pytest.raises(ChatError, match=complaint):
        rendered(row)


def test_each_ignored_key_is_named_once(caplog):
    row = {"id": 1, "empty": "", "messages": [ASK | {"name": "Ana"}, assistant([text("Yes.", citations=[1])])]}
    read(row, row, row | {"source": "web"})
    assert caplog.messages == [
        "<file>, line 1: ignoring the row key 'id', the message key 'name', the part key 'citations', "
        "here and in later rows.",
        "<file>, line 3: ignoring the row key 'source', here and in later rows.",
    ]


@given(conversations(quotes=True))
def test_what_was_read_reads_back_as_itself(conversation):
    try:
        (chat,) = read({"messages": conversation[0], "tools": conversation[1]})
    except ChatError:
        return
    assert rendered({"messages": chat.messages, "tools": chat.tools}) == render(chat.messages, chat.tools)


KEYS = st.sampled_from(
    [
        "messages",
        "prompt",
        "completion",
        "chosen",
        "instruction",
        "input",
        "output",
        "history",
        "system",
        "tools",
        "role",
        "content",
        "type",
        "text",
        "value",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "weight",
        "train",
        "label",
        "reasoning",
        "ipython",
        "channel",
    ]
)
WORDS = st.sampled_from(
    ["", "user", "assistant", "tool", "tool_call", "tool_result", "thinking", "text", "analysis", A]
)
ANYTHING = st.recursive(
    WORDS | st.sampled_from([None, True, 0, 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, ANYTHING, max_size=3), st.dictionaries(KEYS, ANYTHING, max_size=2), WORDS, ANYTHING)
def test_any_row_is_read_or_refused_with_a_message(row, extra, role, content):
    messages = [{"role": role, "content": content, **extra}, assistant([{"type": role, **extra}]), result(content)]
    for attempt in (row, {"prompt": "x", **row}, *({"messages": [m], **row} for m in messages), {"messages": messages}):
        try:
            assert rendered(attempt).endswith("<|eot_id|>")
        except ChatError as error:
            assert str(error).startswith("<file>, line 1: ")
