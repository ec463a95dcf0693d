import pytest
from chats import WEATHER, apply_template, assistant, call, conversations, supervised, user
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from marin_sft import ChatError, render

OPENING = "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
ASSISTANT = "<|start_header_id|>assistant<|end_header_id|>\n\n"


def body(message):
    """What is written for an assistant message, which must be the same in the template."""
    text = render([message])
    assert apply_template([message])[0] == text
    return text.removeprefix(OPENING + "<|eot_id|>" + ASSISTANT).removesuffix("<|eot_id|>")


def test_delphis_cases_give_their_text_and_spans(delphi_cases, encoders):
    for case in delphi_cases:
        assert render(case["messages"], **case["options"]) == case["text"]
        assert apply_template(case["messages"], **case["options"]) == (case["text"], case["supervised"])
        for encoder in encoders.values():
            example = encoder.encode(case["messages"], case["options"].get("tools"))
            assert supervised(encoder, example) == case["supervised"]


def test_a_conversation_with_everything():
    messages = [
        {"role": "system", "content": "Help."},
        user("Rain in Århus?"),
        assistant(
            "One moment.", reasoning_content="\nLook it up.\n", tool_calls=[call("weather", {"z": "Å<", "a": 1})]
        ),
        {"role": "tool", "content": "wet"},
    ]
    assert render(messages, [WEATHER], add_generation_prompt=True, enable_thinking=False) == (
        f"{OPENING}Help.\n\n# Tools\n\nYou may call one or more of the following functions. Emit each call as a JSON "
        'object {"name": ..., "arguments": ...} between <|tool_call|> and <|tool_call_end|>:\n\n'
        '{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}<|eot_id|>'
        "<|start_header_id|>user<|end_header_id|>\n\nRain in Århus?<|eot_id|>"
        f"{ASSISTANT}<|start_think|>\nLook it up.\n<|end_think|>\n\nOne moment.\n"
        '<|tool_call|>\n{"name": "weather", "arguments": {"z": "Å<", "a": 1}}\n<|tool_call_end|><|eot_id|>'
        "<|start_header_id|>tool<|end_header_id|>\n\n<|tool_result|>\nwet\n<|tool_result_end|><|eot_id|>"
        f"{ASSISTANT}<|start_think|>\n\n<|end_think|>\n\n"
    )


@settings(max_examples=200)
@given(conversations(quotes=True), st.booleans(), st.sampled_from([None, True, False]))
def test_the_template_gives_the_same_text_and_spans(encoder, conversation, prompt, thinking):
    messages, tools = conversation
    text, spans = apply_template(messages, tools=tools, add_generation_prompt=prompt, enable_thinking=thinking)
    assert render(messages, tools, prompt, thinking) == text
    assert supervised(encoder, encoder.encode(messages, tools)) == spans


@pytest.mark.parametrize(
    "content",
    [
        "<think>\nhm\n</think>\n\nyes",
        "hm</think>yes",
        "<|start_think|>hm<|end_think|>yes",
        "\n<|start_think|>\nhm\n<|end_think|>\n\nyes",
    ],
)
def test_reasoning_inside_the_content_is_read_as_reasoning(content):
    assert body(assistant(content)) == "<|start_think|>\nhm\n<|end_think|>\n\nyes"


@pytest.mark.parametrize(
    "content",
    [
        "Strip it:\n```python\nre.sub('<think>.*</think>', '', text)\n```",
        "Models write between <think> and </think>, then answer.",
        "It ends with </think> and a blank line.",
        "Split on `</think>` first.",
        'Call text.split("</think>").',
        "Like so:\n```\nthoughts\n</think>\n```",
    ],
)
def test_a_tag_that_is_only_mentioned_stays_text(content):
    assert body(assistant(content)) == content


def test_only_the_first_closing_tag_ends_the_reasoning():
    assert body(assistant("a</think>b</think>c")) == "<|start_think|>\na\n<|end_think|>\n\nb</think>c"


def test_a_reasoning_field_leaves_the_content_alone():
    assert body(assistant("a</think>b", reasoning_content="")) == "a</think>b"


def test_arguments_as_a_dict_and_as_a_string_are_encoded_once():
    written = '\n<|tool_call|>\n{"name": "f", "arguments": {"x": null}}\n<|tool_call_end|>'
    assert body(assistant(None, tool_calls=[call("f", {"x": None})])) == written
    assert body(assistant(None, tool_calls=[call("f", '{"x": null}')])) == written


def test_null_keys_of_a_message_change_nothing():
    padded = assistant("hi", reasoning_content=None, tool_calls=None, weight=None, name=None)
    assert body(padded) == "hi"


def test_the_encoder_honours_other_tools_flags(encoder):
    assert supervised(encoder, encoder.encode([assistant("a", train=False), user("b"), assistant("c")])) == [
        "c<|eot_id|>"
    ]


def test_text_parts_are_joined():
    assert body(assistant([{"type": "text", "text": "a "}, {"type": "text", "text": "b"}])) == "a b"


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ({"role": "narrator", "content": "x"}, "the role is 'narrator'"),
        ({"role": "system", "content": "x"}, "only the first message"),
        (user([{"type": "image_url", "image_url": "x"}]), "'image_url'"),
        (user({"text": "x"}), "must be a string"),
    ],
)
def test_render_and_the_template_both_refuse(message, complaint):
    with pytest.raises(ChatError, match=f"message 2: .*{complaint}"):
        render([user("hi"), message])
    with pytest.raises(TemplateError):
        apply_template([user("hi"), message])


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("hello", "expected an object"),
        ({"role": "user", "text": "x"}, 'no "content"'),
        (user(3), "must be a string"),
        (user("\ud83d"), "surrogate"),
        (user("x", tool_calls=[call("f", {})]), "only an assistant"),
        (assistant("x", reasoning_content=["y"]), "reasoning_content must be a string"),
        (assistant("x", tool_calls=[{"arguments": {}}]), 'needs a "name"'),
        (assistant("x", tool_calls=[{"name": "f", "parameters": {"a": 1}}]), 'rename them to "arguments"'),
        (assistant("x", tool_calls=[{"name": "f", "args": {"a": 1}}]), 'has "args"'),
        (assistant("x", train=False, weight=1), "disagree"),
        (assistant("x", tool_calls=[call("f", {"a": float("nan")})]), "cannot be written as JSON"),
        *[(assistant("x", weight=weight), "weight must be") for weight in (-1, float("nan"), 10**400, "1")],
    ],
)
def test_a_bad_message_is_named(message, complaint):
    with pytest.raises(ChatError, match=f"message 1: .*{complaint}"):
        render([message])


def test_the_stated_limits():
    nested = {}
    for _ in range(63):
        nested = {"a": nested}
    assert render([user("x")], [nested]).count('{"a"') == 63
    with pytest.raises(ChatError, match="64 levels"):
        render([user("x")], [{"a": nested}])
    with pytest.raises(ChatError, match="33,554,432 characters"):
        render([user("x" * 2**20)] * 32)
    with pytest.raises(ChatError, match="no messages"):
        render([])
