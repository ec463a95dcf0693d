"""Sources that are cut down, and runs that branch from one trunk."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from corpora import as_text
from hypothesis import given
from hypothesis import strategies as st
from marin_data import DataError, lm_mixture_data_config
from marin_data._order.sample import sample_runs


def rows_in(size, count):
    return [
        row for start, length in zip(*sample_runs(size, count), strict=True) for row in range(start, start + length)
    ]


def rows_of(data, name, total):
    batch = data.rows(0, total)
    return [row.tobytes() for row in batch.tokens[batch.source == data.sources.index(name)]]


@given(st.integers(1, 13_000), st.floats(0, 1), st.floats(0, 1))
def test_a_sample_has_its_size_and_lies_within_any_larger_one(size, one, other):
    small, large = sorted(max(1, round(share * size)) for share in (one, other))
    rows = rows_in(size, large)
    assert rows == sorted(set(rows)) and len(rows) == large and rows[-1] < size
    assert set(rows_in(size, small)) <= set(rows)


def test_a_sample_of_a_huge_source_is_even_and_is_few_runs():
    starts, lengths = sample_runs(10**12, 10**9)
    assert len(starts) <= 8192
    assert np.bincount(starts // 10**11, lengths) == pytest.approx([10**8] * 10, rel=0.01)


def test_golden_samples():
    assert rows_in(100, 5) == [37, 55, 79, 83, 95]
    assert rows_in(10**10, 3) == [3224256958, 5556532641, 6989416207]


@pytest.mark.parametrize("memory_bytes", [0, 2**30])
def test_a_cut_source_repeats_one_sample_whatever_the_mixture(caches, memory_bytes):
    def opened(weights, **settings):
        return lm_mixture_data_config(caches, weights, **settings).open(16, memory_bytes=memory_bytes)

    data = opened({"wiki": 1, "books": 1}, unique_tokens={"wiki": 3.3e2})
    sample = rows_of(data, "wiki", 120)
    assert len(set(sample)) == 20 and sorted(sample) == sorted(3 * sample[:20])
    assert (data.usage(120)[1].available_tokens, data.usage(120)[1].epochs) == (320, 3)
    assert set(rows_of(opened({"wiki": 9, "code": 1}, unique_tokens={"wiki": 320}, seed=5), "wiki", 40)) == set(sample)
    assert set(sample) < set(rows_of(opened({"wiki": 1}, unique_share={"wiki": 0.5}), "wiki", 500))
    assert set(sample) < set(rows_of(opened({"wiki": 1}), "wiki", 500))
    assert rows_of(pickle.loads(pickle.dumps(data)), "wiki", 120) == sample


def test_a_cut_is_in_the_identity_and_the_epochs_but_not_the_seed(caches):
    whole = lm_mixture_data_config(caches, {"wiki": 1})
    cut = lm_mixture_data_config(caches, {"wiki": 1}, unique_tokens={"wiki": 160})
    assert cut.seed == whole.seed and cut.open(16).identity(5) != whole.open(16).identity(5)
    assert replace(whole, unique_tokens={"wiki": 10**9}).open(16).identity(5) == whole.open(16).identity(5)
    assert replace(whole, unique_tokens={"code": 160}, unique_share={"wiki": 1}) == whole
    with pytest.raises(DataError, match='"wiki" would be read 3 times'):
        replace(cut, max_epochs=2).open(16, total_rows=30)


def test_a_row_of_a_sample_is_traced_to_its_line(caches):
    data = lm_mixture_data_config(caches, {"wiki": 1}, unique_tokens={"wiki": 640}).open(64)
    for row in range(10):
        segment = data.trace(row)[1]
        assert as_text(data.rows(row, row + 1).tokens[0, segment.start :]).startswith(f"wiki {segment.line - 1} ")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unique_tokens": {"wiki": 15}}, "less than one row"),
        ({"unique_tokens": {"wiki": 0.5}}, "whole number"),
        ({"unique_tokens": {"wikki": 99}}, 'Did you mean "wiki"'),
        ({"unique_tokens": 99}, "must map sources"),
        ({"unique_share": {"wiki": 50}}, "at most 1"),
        ({"unique_share": {"wiki": 0.5}, "unique_tokens": {"wiki": 99}}, "Give it one"),
    ],
)
def test_a_bad_cut_is_named(caches, settings, message):
    with pytest.raises(DataError, match=message):
        lm_mixture_data_config(caches, {"wiki": 1}, **settings).open(16)


@given(st.integers(1, 200), st.sampled_from([None, 7]), st.sampled_from([True, False, "full"]))
def test_a_branch_has_its_trunks_rows_and_identity_until_it_parts(caches, start, seed, shuffle):
    trunk = {"code": caches["code"], "wiki": caches["wiki"]}
    common = {"weights": {"code": 1, "wiki": 2}, "seed": seed, "shuffle": shuffle}
    plain = lm_mixture_data_config(trunk, **common).open(8)
    later = {"schedule": {start: {"books": 1, "wiki": 1}}, "unique_tokens": {"books": 80}}
    branch = lm_mixture_data_config(caches, **common, **later).open(8)
    assert all(map(np.array_equal, plain.rows(0, start), branch.rows(0, start)))
    assert plain.identity(start) == branch.identity(start)
    assert plain.identity(start + 1) != branch.identity(start + 1)


def test_max_epochs_holds_past_total_rows(caches):
    data = lm_mixture_data_config(caches, {"code": 1}, max_epochs=1).open(16, total_rows=10)
    epoch = data.usage(1)[0].available_tokens // 16
    assert len(data.rows(10, epoch).tokens) == epoch - 10
    with pytest.raises(DataError, match=r'"code" would be read .* \(limit 1\)'):
        data.rows(epoch, epoch + 1)
