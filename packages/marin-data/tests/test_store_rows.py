"""Rows that arrive already packed."""

from types import SimpleNamespace

import numpy as np
import pytest
from corpora import ids_of
from marin_data import DataError, lm_mixture_data_config, store_rows

ROWS = {
    "tokens": [[1, 2, 256, 4], [5, 6, 0, 0], [7, 8, 9, 257]],
    "loss_weight": [[0, 0.5, 1, 0], [0, 2, 0, 0], [0, 0, 0, 1]],
    "segment_ids": [[0, 0, 0, 1], [3, 3, -1, -1], [0, 0, 0, 0]],
}


def packed(**changes):
    return SimpleNamespace(**ROWS | changes)


def test_rows_stay_whole_in_a_mixture_with_text(tmp_path, tokenizer, caches):
    cache = store_rows(iter([packed(), packed()]), tmp_path, tokenizer, validation=packed())
    cache.verify()
    assert ids_of(cache) == [[1, 2, 256], [4], [5, 6], [7, 8, 9, 257]] * 2
    components = {"chat": cache, "wiki": caches["wiki"]}
    config = lm_mixture_data_config(components, {"chat": 1, "wiki": 1}, validation="chat", shuffle=False)
    data = config.open(6)
    batch, scored = data.rows(0, 6), data.validation["chat"].rows(0, 3)
    for name, padding in [("tokens", 0), ("loss_weight", 0), ("segment_ids", -1)]:
        expected = [[*row, padding, padding] for row in ROWS[name]]
        assert getattr(batch, name)[batch.source == 0].tolist() == getattr(scored, name).tolist() == expected
    assert data.validation["chat"].num_bytes == 2.5
    assert [(segment.stop, segment.file) for segment in data.trace(int(batch.source.argmin()))] == [
        (3, None),
        (4, None),
    ]
    with pytest.raises(DataError, match='"chat" holds packed rows of 4 tokens, which are never cut'):
        config.open(3)


def test_a_finished_cache_is_kept(tmp_path, tokenizer):
    assert store_rows([packed()], tmp_path, tokenizer) == store_rows([packed()], tmp_path, tokenizer)
    with pytest.raises(DataError, match="holds other rows"):
        store_rows([packed(tokens=np.ones((3, 4), int))], tmp_path, tokenizer)


def with_last_row(name, row):
    return packed(**{name: [*ROWS[name][:2], row]})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (with_last_row("tokens", [1, 1, 1, 258]), "Row 5 .* outside the tokenizer's 258 ids"),
        (with_last_row("tokens", [1, 1, 1, -100]), "Row 5 .* outside the tokenizer's"),
        (with_last_row("tokens", [1, 1, 1, 1.5]), "integer tokens"),
        (with_last_row("loss_weight", [0, 1, 1, float("nan")]), "Row 5 .* negative or not finite"),
        (with_last_row("segment_ids", [0, 0, 0, -1]), "a loss weight on padding"),
        (with_last_row("segment_ids", [-1, 0, 0, 0]), "before its end"),
        (with_last_row("segment_ids", [1, 1, 0, 0]), "decrease"),
        (packed(tokens=[1, 2, 3, 4]), "must be \\[rows, seq_len\\]"),
        (packed(**{name: np.zeros((1, 5), int) for name in ROWS}), "rows of 5 tokens, after rows of 4"),
    ],
)
def test_bad_rows_are_named_and_leave_no_cache(tmp_path, tokenizer, batch, message):
    with pytest.raises(DataError, match=message):
        store_rows([packed(), batch], tmp_path, tokenizer)
    with pytest.raises(DataError, match="no rows to store"):
        store_rows([], tmp_path, tokenizer)
    assert not (tmp_path / "manifest.json").exists()
