"""The arithmetic that decides which row comes when."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import reference_order
from hypothesis import example, given, settings
from hypothesis import strategies as st
from marin_data import BlockShuffleConfig
from marin_data._order.interleave import Interleave, Stage
from marin_data._order.row_order import RowOrder
from marin_data._order.shuffle import shuffled_rows
from marin_data._order.weights import UNITS, checked_shares, quantise

weight_lists = st.lists(st.floats(1e-5, 1) | st.integers(1, 9), min_size=1, max_size=30)
positions = st.integers(0, 30_000) | st.sampled_from([2**31 - 9, 2**32 - 9, 10**10]) | st.integers(0, 2**61)
blocks = st.builds(BlockShuffleConfig, st.integers(1, 9), st.integers(1, 9))
shuffles = st.sampled_from([False, "full", BlockShuffleConfig()]) | blocks
seeds = st.integers(0, 2**64 - 1)
FIBONACCI = [1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377]  # The deepest tree.


def named(values):
    return {f"s{number}": value for number, value in enumerate(values)}


def order_of(stages, sizes, shuffle, seed, start, stop):
    interleave = Interleave([Stage(row, quantise(weights)) for row, weights in stages.items()])
    sources, rows = RowOrder(interleave, sizes, shuffle, seed).between(start, stop)
    names = list(sizes)
    return [(names[source], row) for source, row in zip(sources.tolist(), rows.tolist(), strict=True)]


def draws(shuffle, size, key, start, stop):
    turns = np.arange(start, stop, dtype=np.uint64)
    return shuffled_rows(shuffle, turns, np.full_like(turns, size), np.full_like(turns, key)).astype(np.int64)


@given(weight_lists, positions)
@example([1] * 100, 0)
@example([0.99999, 0.00001], 49_800)
@example(FIBONACCI, 0)
def test_every_prefix_is_within_two_rows_of_its_share(weights, start):
    units = quantise(named(weights))
    counts = Interleave([Stage(0, units)]).rows_drawn(start)
    assert counts.total() == start
    order = order_of({0: units}, dict.fromkeys(units, 1), False, 0, start, start + 400)
    for length, (source, _) in enumerate(order, start + 1):
        counts[source] += 1
        assert all(abs(counts[name] * UNITS - length * units[name]) < 2 * UNITS for name in units)


@given(weight_lists, st.sampled_from([0.1, 3, 1e-7, 1e9, 1 / 3]))
@example([7, 3], 0.1)
@example([1, 1023], 0.1)
def test_shares_do_not_depend_on_scale_or_order(weights, scale):
    weights = named(weights)
    shares = checked_shares(weights, weights)
    assert checked_shares({name: weights[name] * scale for name in reversed(weights)}, weights) == shares
    assert checked_shares(shares, weights) == shares
    total = sum(map(Fraction, weights.values()))
    assert all(abs(shares[name] - weights[name] / total) < 2e-11 for name in weights)


@given(shuffles, st.integers(1, 700), seeds, st.integers(0, 2**40))
def test_each_epoch_gives_each_row_once(shuffle, size, key, epoch):
    assert sorted(draws(shuffle, size, key, epoch * size, (epoch + 1) * size)) == list(range(size))


@given(st.sampled_from(["full", BlockShuffleConfig(), BlockShuffleConfig(2, 4)]), seeds)
def test_sixteen_rows_come_in_a_new_order_each_epoch(shuffle, key):
    assert len({tuple(epoch) for epoch in draws(shuffle, 16, key, 0, 48).reshape(3, 16)}) == 3


def test_a_small_permutation_sends_each_row_everywhere_equally_often():
    counts = Counter(zip(draws("full", 7, 1, 0, 7 * 7000).tolist(), list(range(7)) * 7000, strict=True))
    assert len(counts) == 49
    assert all(abs(count - 1000) < 130 for count in counts.values())  # 4.4 standard deviations.


@pytest.mark.parametrize("size", [3 * 131_072 + 700, 131_072 + 1, 5000])
def test_batches_of_a_sorted_corpus_are_as_mixed_as_a_random_draw(size):
    def skews(rows):
        """The chi-square of ten topics in each batch of 256: its mean is 9 in a random draw."""
        topics = (rows * 10 // size).reshape(-1, 256)
        return np.array([((np.bincount(batch, minlength=10) - 25.6) ** 2 / 25.6).sum() for batch in topics])

    for start in (0, size - 2048):  # The end of the epoch is where a short window would be.
        found = np.array([skews(draws(BlockShuffleConfig(), size, key, start, start + 2048)) for key in range(50)])
        assert found.mean() < 9.7
        assert found.max() < 38  # One in 50,000 random batches is worse.


@given(blocks, st.integers(1, 2000), seeds)
def test_a_window_touches_no_more_blocks_than_are_kept_in_memory(config, size, key):
    windows = -(-size // (config.io_block_size * config.window_blocks))
    for window in np.array_split(draws(config, size, key, 0, size), windows):
        assert len(np.unique(window // config.io_block_size)) <= config.window_blocks + 3


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=6), st.data(), shuffles, seeds, positions)
def test_the_order_is_that_of_plain_integer_arithmetic(weights, data, shuffle, seed, start):
    units = quantise(named(weights))
    sizes = {name: data.draw(st.integers(1, 300) | st.integers(1, 2**45)) for name in units}
    plain = (shuffle.io_block_size, shuffle.window_blocks) if isinstance(shuffle, BlockShuffleConfig) else shuffle
    expected = [reference_order.row_at(row, units, sizes, plain, seed) for row in range(start, start + 18)]
    assert order_of({0: units}, sizes, shuffle, seed, start, start + 18) == expected


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any), min_size=2, max_size=4), shuffles)
@example([[1, 1, 0], [1, 0, 1], [1, 1, 1]], "full")
def test_a_schedule_leaves_the_past_alone_and_each_source_goes_straight_on(weights, shuffle):
    starts, sizes = [0, 10_000, 10_001, 16_384][: len(weights)], named([50, 7000, 333])
    stages = dict(zip(starts, map(named, weights), strict=True))
    order = order_of(stages, sizes, shuffle, 5, 0, 17_000)
    assert order[:10_000] == order_of({0: stages[0]}, sizes, shuffle, 5, 0, 10_000)
    for name in sizes:
        rows = [row for source, row in order if source == name]
        assert rows == [row for _, row in order_of({0: {name: 1}}, sizes, shuffle, 5, 0, len(rows))]
    last, counts = stages[starts[-1]], Counter(source for source, _ in order[starts[-1] :])
    assert all(abs(counts[name] - counts.total() * last[name] / sum(last.values())) < 2 for name in sizes)
