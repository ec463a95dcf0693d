import pickle

import numpy as np
import pytest
from chats import QUOTES, assistant, call, conversations, supervised, user
from hypothesis import given
from marin_sft import ChatEncoder, ChatError, NotAChatTokenizer, pack, prepare_tokenizer, render
from small_tokenizers import MARKERS, gemma_style, gpt2_style, llama_3_style, load, save

TWO_REPLIES = [user("a"), assistant("b"), user("c"), assistant("d")]


@pytest.fixture(scope="module")
def servers(folders):
    return {style: load(folder) for style, folder in folders.items()}


def assert_replies_follow_their_prompts(encoder, messages, tools=None):
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            prompt = encoder.encode_prompt(messages[:index], tools)
            example = encoder.encode(messages, tools)
            assert example.tokens[: len(prompt)].tolist() == prompt
            assert example.loss_weight[len(prompt) - 1 : len(prompt) + 1].tolist() == [0, 1]


@pytest.mark.parametrize("reply", ["", "\nHi", "\n\nHi", " ab", "Hi ", "Hi 🙂", "🙂", "\n", "Hi.\n"])
def test_supervised_tokens_decode_to_exactly_the_reply(encoders, reply):
    for encoder in encoders.values():
        example = encoder.encode([user("Say it."), assistant(reply)] * 2)
        assert supervised(encoder, example) == [reply + "<|eot_id|>"] * 2


@given(conversations(quotes=True))
def test_tokens_decode_to_the_rendered_text(encoders, conversation):
    for encoder in encoders.values():
        assert encoder.decode(encoder.encode(*conversation).tokens) == render(*conversation)


@given(conversations(quotes=True))
def test_the_ids_before_each_reply_are_its_generation_prompt(encoders, conversation):
    for encoder in encoders.values():
        assert_replies_follow_their_prompts(encoder, *conversation)


@given(conversations())
def test_a_server_that_tokenizes_the_whole_text_gets_the_same_ids(encoders, servers, conversation):
    for style, encoder in encoders.items():
        for thinking in (None, False):
            text = render(*conversation, add_generation_prompt=True, enable_thinking=thinking)
            served = servers[style].encode(text, add_special_tokens=False).ids
            assert encoder.encode_prompt(*conversation, enable_thinking=thinking) == served, style


@given(conversations(quotes=True))
def test_content_cannot_forge_a_turn(encoders, servers, conversation):
    messages, tools = conversation
    turns = len(messages) + (messages[0]["role"] != "system")
    for style, encoder in encoders.items():
        tokens = encoder.encode(messages, tools).tokens.tolist()
        counts = [tokens.count(servers[style].token_to_id(marker)) for marker in MARKERS[:4]]
        assert counts == [1, turns, turns, turns], style


@pytest.mark.parametrize("quote", QUOTES)
def test_a_quoted_special_token_stays_text(encoders, servers, quote):
    def chat(text):
        return [
            user(text),
            assistant(f"x {text}", tool_calls=[call("f", {"a": text})]),
            {"role": "tool", "content": text},
        ]

    for style, encoder in encoders.items():
        id_ = servers[style].token_to_id(quote)
        quoting, plain = encoder.encode(chat(quote), [{"a": quote}]), encoder.encode(chat(""), [{}])
        assert quoting.tokens.tolist().count(id_) == plain.tokens.tolist().count(id_), style


def test_think_markers_are_real_only_at_the_start_of_a_reply(encoder, servers):
    think = servers["llama-3"].token_to_id("<|start_think|>")
    thought = "<|start_think|>hm<|end_think|>yes"
    assert think in encoder.encode([assistant(thought)]).tokens
    assert think not in encoder.encode([user(thought), assistant("Like " + thought)]).tokens


def test_one_bos_and_a_learnt_stop_where_the_tokenizer_adds_bos_and_pads_with_end_of_turn(tmp_path):
    source = save(llama_3_style(), tmp_path / "base", pad_token="<|eot_id|>")
    prepared = prepare_tokenizer(source, tmp_path / "chat")
    bos, end_of_turn = 300, 309
    assert load(tmp_path / "chat").encode("a").ids[0] == bos
    assert prepared.pad_id == end_of_turn
    example = ChatEncoder(tmp_path / "chat").encode(TWO_REPLIES[:2])
    rows = pack([example], len(example.tokens) + 2, pad_id=prepared.pad_id)
    assert np.flatnonzero(rows.tokens[0] == bos).tolist() == [0]
    assert rows.tokens[0, -3:].tolist() == [end_of_turn] * 3
    assert rows.loss_weight[0, -3:].tolist() == [1, 0, 0]


def test_an_added_token_of_newlines_does_not_reach_back_into_the_prompt(tmp_path):
    prepare_tokenizer(save(gemma_style(), tmp_path / "base"), tmp_path / "chat")
    encoder = ChatEncoder(tmp_path / "chat")
    messages = [user("a"), assistant("\nb")]
    assert_replies_follow_their_prompts(encoder, messages)
    assert supervised(encoder, encoder.encode(messages)) == ["\nb<|eot_id|>"]


def test_only_the_last_reply(encoder):
    example = encoder.encode([*TWO_REPLIES, user("bye")], train_on="last")
    assert supervised(encoder, example) == ["d<|eot_id|>"]
    with pytest.raises(ChatError, match="train_on"):
        encoder.encode(TWO_REPLIES, train_on="final")


def test_weights_of_single_messages(encoder):
    example = encoder.encode([user("a", weight=2), assistant("b", weight=0), user("c"), assistant("d", weight=0.25)])
    assert supervised(encoder, example) == ["a<|eot_id|>", "d<|eot_id|>"]
    assert example.loss_weight[example.loss_weight > 0].tolist() == [2, 2, 0.25, 0.25]
    assert (example.tokens.dtype, example.loss_weight.dtype) == (np.int32, np.float32)


def test_an_encoder_can_be_sent_to_another_process(encoder):
    copy = pickle.loads(pickle.dumps(encoder))
    assert copy.encode_prompt(TWO_REPLIES) == encoder.encode_prompt(TWO_REPLIES)


def test_a_base_tokenizer_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(NotAChatTokenizer, match="prepare_tokenizer"):
        ChatEncoder(save(gpt2_style(), tmp_path / "base"))
