import json

import numpy as np
import pytest
from small_tokenizers import MARKERS


@pytest.fixture
def ids(folders):
    added = json.loads((folders["gpt2"] / "tokenizer.json").read_bytes())["added_tokens"]
    return {token["content"].strip("<|>"): token["id"] for token in added if token["content"] in MARKERS}


@pytest.fixture
def encoder(encoders):
    return encoders["gpt2"]


@pytest.fixture
def tables(encoder):
    return np.random.default_rng(0).normal(1, 1, (2, encoder.vocab_size, 32))


def test_trained_rows_are_kept_and_missing_ones_are_not(encoder, tables):
    assert encoder.untrained_markers(*tables) == ()
    assert encoder.untrained_markers(tables[0, :-2]) == (encoder.vocab_size - 2, encoder.vocab_size - 1)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_row_that_is_zero_the_mean_or_a_twin_is_untrained(encoder, tables, ids, scale):
    embedding = tables[0]
    embedding[ids["eot_id"]] = 1e-20
    embedding[ids["tool_call"]] = embedding.mean(axis=0)
    embedding[ids["tool_result"]] = embedding[7] + 0.01
    expected = tuple(sorted(ids[name] for name in ("eot_id", "tool_call", "tool_result")))
    assert encoder.untrained_markers(scale * embedding) == expected
    assert encoder.untrained_markers(scale * embedding, tables[1]) == expected


def test_a_marker_that_is_only_read_is_judged_by_its_embedding(encoder, tables, ids):
    embedding, head = tables
    head[[id_ for name, id_ in ids.items() if name != "eot_id"]] = head[7]
    written = ("start_think", "end_think", "tool_call", "tool_call_end")
    assert set(encoder.untrained_markers(embedding, head)) == {ids[name] for name in written}
    head[ids["eot_id"]] = head[7]
    assert set(encoder.untrained_markers(embedding, head)) == set(ids.values()) - {ids["begin_of_text"]}
