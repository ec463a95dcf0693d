import pytest
from chats import FRAGMENTS, apply_template, assistant, call, replies, texts
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_sft import parse_reply, render
from small_tokenizers import MARKERS

GOOD_CALL = '\n<|tool_call|>\n{"name": "f", "arguments": {}}\n<|tool_call_end|>'


def filled(message):
    return {"reasoning_content": "", "tool_calls": [], **message}


@given(replies(texts()))
def test_text_round_trips(message):
    reply = parse_reply(apply_template([message])[1][0])
    assert (filled(reply.message), reply.problems) == (message, ())
    assert render([reply.message]) == render([message])


@given(replies(texts(quotes=True)))
def test_ids_round_trip_even_where_markers_are_quoted(encoders, message):
    for encoder in encoders.values():
        example = encoder.encode([message])
        reply = encoder.parse_reply(example.tokens[example.loss_weight > 0])
        assert (filled(reply.message), reply.problems) == (message, ())
        assert encoder.encode_prompt([reply.message]) == encoder.encode_prompt([message])


def test_delphis_replies_parse(delphi_cases):
    for span in [span for case in delphi_cases for span in case["supervised"]]:
        reply = parse_reply(span)
        assert reply.problems == ()
        assert apply_template([reply.message])[1] == [span.replace('":"', '": "')]


def test_a_message_has_only_the_keys_that_it_needs():
    assert parse_reply("Hi<|eot_id|>").message == assistant("Hi")
    assert parse_reply(GOOD_CALL + "<|eot_id|>").message == assistant("", tool_calls=[call("f", {})])


def test_other_spacing_around_markers_is_no_problem():
    text = '\n<|start_think|>a<|end_think|>\nb<|tool_call|>{"arguments":{},"name":"f"}<|tool_call_end|>\n<|eot_id|>\n'
    reply = parse_reply(text)
    assert (reply.message, reply.problems) == (assistant("b", reasoning_content="a", tool_calls=[call("f", {})]), ())


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("Hi", "does not end with <|eot_id|>"),
        ("Hi<|eot_id|>more", "goes on after"),
        ("<|start_think|>hm<|eot_id|>", "does not end with <|end_think|>"),
        ("Hi<|end_think|><|eot_id|>", "<|end_think|> is out of place"),
        ("<|tool_result|><|eot_id|>", "<|tool_result|> is out of place"),
        ("<|tool_call|>{<|eot_id|>", "does not end with <|tool_call_end|>"),
        (GOOD_CALL + "Done.<|eot_id|>", "text follows it"),
    ],
)
def test_a_malformed_turn_is_reported(text, problem):
    (reported,) = parse_reply(text).problems
    assert problem in reported


@pytest.mark.parametrize(
    "written",
    [
        "{oops}",
        "[]",
        '{"name": "f"}',
        '{"name": 1, "arguments": {}}',
        '{"name": "f", "arguments": "{}"}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": "\\ud800"}}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_bad_call_stays_in_the_content_and_a_good_one_is_still_read(written):
    bad_call = f"<|tool_call|>{written}<|tool_call_end|>"
    reply = parse_reply(f"Hi{bad_call}{GOOD_CALL}<|eot_id|>")
    assert reply.message == assistant("Hi" + bad_call, tool_calls=[call("f", {})])
    assert [problem[:12] for problem in reply.problems] == ["tool call 1:"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*MARKERS, GOOD_CALL]) | st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_any_text_gives_a_message_that_can_be_rendered(text):
    reply = parse_reply(text)
    assert render([reply.message]).endswith("<|eot_id|>")
    assert "<|eot_id|>" in text or reply.problems


@given(st.lists(st.integers(-2, 330), max_size=20))
def test_any_ids_give_a_message_that_can_be_rendered(encoders, ids):
    for encoder in encoders.values():
        assert render([encoder.parse_reply(ids).message]).endswith("<|eot_id|>")


def test_padding_after_the_turn_is_ignored_and_stray_ids_are_reported(encoders):
    encoder = encoders["bytes"]
    end_of_turn, end_of_text = encoder.stop_ids
    assert encoder.parse_reply([*b"Hi", end_of_turn, end_of_text, end_of_text]).problems == ()
    assert encoder.parse_reply([*b"Hi", 999, end_of_turn]).problems == ("999 is not a token's id",)
    assert "<|end_of_text|> is out of place" in encoder.parse_reply([*b"Hi", end_of_text]).problems
