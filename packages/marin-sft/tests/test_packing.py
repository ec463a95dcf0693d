import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_sft import ChatError, Example, pack


def examples_of(lengths):
    """Each example's tokens say which it is and where they stand in it."""
    return [
        Example(np.arange(length, dtype=np.int32) + 10_000 * number, np.linspace(1, 2, length, dtype=np.float32))
        for number, length in enumerate(lengths, 1)
    ]


@given(st.lists(st.integers(1, 90) | st.integers(1, 3), max_size=60), st.integers(1, 80), st.booleans())
def test_every_conversation_that_fits_is_there_once_and_whole(lengths, seq_len, one_per_row):
    examples = examples_of([1, *lengths])
    rows = pack(iter(examples), seq_len, one_per_row=one_per_row, pad_id=7)
    found = []
    for tokens, weights, segments in zip(rows.tokens, rows.loss_weight, rows.segment_ids, strict=True):
        used = np.count_nonzero(segments >= 0)
        assert segments[0] == 0 and set(np.diff(segments[:used])) <= {0, 1}
        assert (segments[used:] == -1).all() and (tokens[used:] == 7).all() and not weights[used:].any()
        found += [(tokens[segments == s].tolist(), weights[segments == s].tolist()) for s in range(segments.max() + 1)]
    fitting = [(e.tokens.tolist(), e.loss_weight.tolist()) for e in examples if len(e.tokens) <= seq_len]
    assert (found if one_per_row else sorted(found)) == fitting
    assert rows.dropped == rows.too_long == len(examples) - len(fitting)
    assert rows.tokens.shape[1] == seq_len
    assert not one_per_row or len(rows.tokens) == len(fitting)


@pytest.mark.parametrize(
    ("draw", "seq_len"),
    [
        (lambda random: random.lognormal(5, 1, 5000), 1024),
        (lambda random: random.uniform(1, 512, 20000), 512),
        (lambda random: random.uniform(75, 100, 5000), 1024),
        (lambda random: random.normal(125, 25, 5000), 512),
    ],
    ids=["long-tailed", "uniform", "narrow", "normal"],
)
def test_a_large_set_has_at_most_two_percent_padding(draw, seq_len):
    lengths = draw(np.random.RandomState(0)).astype(int).clip(1)
    rows = pack(examples_of(lengths), seq_len)
    assert rows.padding == pytest.approx(1 - lengths[lengths <= seq_len].sum() / rows.tokens.size)
    assert rows.padding <= 0.02


def test_rows_depend_only_on_the_examples_and_the_seed():
    examples = examples_of([5, 3, 8, 2, 2, 4, 6, 2])
    rows = pack(examples, 8)
    assert (rows.tokens[:, ::7] // 10_000).tolist() == [[6, 4], [3, 3], [1, 2], [7, 8]]
    assert not np.array_equal(pack(examples, 8, seed=1).tokens, rows.tokens)
    assert [array.dtype for array in (rows.tokens, rows.loss_weight, rows.segment_ids)] == ["i4", "f4", "i4"]


def test_sorted_input_gives_rows_in_no_order():
    lengths = np.sort(np.random.RandomState(0).randint(1, 100, 2000))
    first_example = pack(examples_of(lengths), 100).tokens[:, 0]
    assert abs(np.corrcoef(first_example, np.arange(len(first_example)))[0, 1]) < 0.1


def test_a_prompt_longer_than_the_row_takes_its_reply_with_it(encoder):
    def chat(prompt):
        return encoder.encode([{"role": "user", "content": prompt}, {"role": "assistant", "content": "ok"}])

    unanswered = encoder.encode([{"role": "user", "content": "x"}])
    rows = pack([chat("x" * 100), chat("x"), unanswered], 64)
    assert (rows.too_long, rows.unsupervised, rows.dropped) == (1, 1, 2)
    assert rows.tokens[rows.segment_ids >= 0].tolist() == chat("x").tokens.tolist()
    with pytest.raises(ChatError, match=f"1 are longer than a row of 64.*seq_len of {len(chat('x' * 100).tokens)}"):
        pack([chat("x" * 100)], 64)


@pytest.mark.parametrize(
    ("examples", "seq_len", "complaint"),
    [
        ([], 8, "No conversation is left"),
        (examples_of([1]), 0, "seq_len"),
        ([Example(np.arange(3), np.ones(1))], 8, "one weight for each token"),
    ],
)
def test_bad_arguments(examples, seq_len, complaint):
    with pytest.raises(ChatError, match=complaint):
        pack(examples, seq_len)
