import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_train import Llama3Scaling, ModelConfig, MoeConfig, Rope
from marin_train._errors import TrainError
from marin_train._model.cache import cache_suffices
from marin_train._model.sampling import Sampling, generate
from marin_train._model.vocabulary import grow_vocabulary
from own_models import Looped, Shifting
from plain_decoder import random_model

QWEN = ModelConfig(50, 16, 2, 4, 8, 24, num_kv_heads=2, rope=Rope(100.0, Llama3Scaling(original_length=32)))
LLAMA = dataclasses.replace(QWEN, qk_norm=False, tie_embeddings=True)
MODEL = jax.device_put(random_model(QWEN))
PROMPTS = [[5, 6, 7], [1], list(range(30)), [9, 9]]


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 49), min_size=1, max_size=32), min_size=4, max_size=4))
def test_the_cache_gives_what_the_whole_forward_pass_gives(prompts):
    assert_greedy_replies_follow_the_logits(MODEL, prompts)


@pytest.mark.parametrize(
    ("config", "cached"),
    [
        (Shifting(50, 16, 2), False),
        pytest.param(Looped(**vars(QWEN)), True, marks=pytest.mark.full),
        pytest.param(MoeConfig(**vars(QWEN)), True, marks=pytest.mark.full),
    ],
    ids=["mixing-outside-attention", "looped", "experts"],
)
def test_sampling_follows_a_models_own_forward_pass(config, cached):
    model = jax.device_put(random_model(config))
    assert cache_suffices(model) == cached
    assert_greedy_replies_follow_the_logits(model, PROMPTS)


def assert_greedy_replies_follow_the_logits(model, prompts):
    replies = generate(model, prompts, max_new_tokens=12, temperature=0)
    rows = np.zeros((4, 44), np.int32)
    for row, prompt, reply in zip(rows, prompts, replies, strict=True):
        row[: len(prompt) + 12] = prompt + reply
    for logits, prompt, reply in zip(np.asarray(model(rows)), prompts, replies, strict=True):
        predicting = logits[len(prompt) - 1 :][:12]
        np.testing.assert_allclose(predicting[np.arange(12), reply], predicting.max(axis=-1), atol=1e-4)


def test_a_reply_ends_with_its_stop_id_and_is_streamed():
    unstopped = generate(MODEL, PROMPTS, max_new_tokens=12, seed=1)
    stop, streamed = unstopped[0][4], [[] for _ in PROMPTS]
    stopped = generate(
        MODEL, PROMPTS, max_new_tokens=12, seed=1, stop_ids=[stop], on_token=lambda i, token: streamed[i].append(token)
    )
    assert stopped == streamed == [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in unstopped]
    assert len(set(map(len, stopped))) > 1, "rows must stop at different times"


def test_draws_depend_on_the_seed_and_not_on_batching():
    together = generate(MODEL, PROMPTS, max_new_tokens=12, seed=1)
    assert generate(MODEL, PROMPTS, max_new_tokens=12, seed=1, batch_size=1) == together
    assert generate(MODEL, PROMPTS, max_new_tokens=12, seed=2) != together
    assert len(set(map(tuple, generate(MODEL, [[1]] * 4, max_new_tokens=12)))) == 4


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0.6, 0.3]), (0.5, 1, [1 / 46, 36 / 46, 9 / 46]), (1, 0.8, [0, 2 / 3, 1 / 3]), (1, 0.1, [0, 1, 0])],
)
def test_tokens_are_drawn_in_proportion(temperature, top_p, expected):
    sampling, random = Sampling(1, temperature, top_p, 0, 1), np.random.default_rng(0)
    draws = [sampling.choose(np.log(np.float32([0.1, 0.6, 0.3])), random) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=3) / 4000, expected, atol=0.025)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "Prompt 1"),
        ([1, 2], {}, r"pass \[ids\]"),
        (["text"], {}, "token ids"),
        ([[50]], {}, "outside the model's vocabulary"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
    ],
)
def test_bad_requests_are_refused(prompts, options, message):
    with pytest.raises(TrainError, match=message):
        generate(MODEL, prompts, **options)


@pytest.mark.parametrize("config", [QWEN, LLAMA], ids=["untied", "tied"])
def test_new_and_fresh_rows_start_among_the_trained_ones_and_the_rest_stay(config):
    model = random_model(config)
    tables = {
        name: np.array(getattr(model, name)) for name in ("embedding", "head") if getattr(model, name) is not None
    }
    for table in tables.values():
        table[[3, 4]] = 100
    grown = grow_vocabulary(dataclasses.replace(model, **tables), 53, fresh_ids=[3, 4, 51])
    assert grown.config == dataclasses.replace(config, vocab_size=53)
    fresh = [3, 4, 50, 51, 52]
    for name, table in tables.items():
        rows = np.asarray(getattr(grown, name))
        np.testing.assert_array_equal(np.delete(rows, fresh, axis=0), np.delete(table, [3, 4], axis=0), strict=True)
        assert np.abs(rows[fresh]).max() < 1
        assert len(np.unique(rows[fresh], axis=0)) == 5
    shares = np.exp(np.asarray(grown([[5, 6, 7, 8]])))
    assert (shares[..., fresh].sum(axis=-1) / shares.sum(axis=-1)).max() < 5 / 53


def test_a_vocabulary_never_shrinks():
    assert grow_vocabulary(MODEL, 40, fresh_ids=[39]).config == QWEN
    with pytest.raises(TrainError, match="fresh_ids has 60"):
        grow_vocabulary(MODEL, 60, fresh_ids=[60])


def test_a_fresh_id_can_start_like_a_trained_one():
    grown = grow_vocabulary(MODEL, 52, like={51: 7})
    head = np.asarray(grown.embedding if grown.head is None else grown.head)
    assert np.argmin(np.linalg.norm(head[:51] - head[51], axis=1)) == 7
    assert np.linalg.norm(head[51] - head[7]) < np.linalg.norm(head[50] - head[7]) / 5
    with pytest.raises(TrainError, match="fresh ids to trained ones"):
        grow_vocabulary(MODEL, 52, like={51: 50})
