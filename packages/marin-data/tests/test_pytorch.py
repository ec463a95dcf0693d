"""Rows as transformers takes them."""

import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_data import Batch, DataError, TorchDataset, transformers_inputs


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.integers(0, 3), st.randoms())
def test_positions_start_anew_in_each_document_and_labels_follow_the_weights(lengths, padding, draw):
    segments = [number for number, length in enumerate(lengths) for _ in range(length)] + [-1] * padding
    positions = [place for length in [*lengths, padding] for place in range(length)]
    weights = [draw.randint(0, 1) * (p > 0 and s >= 0) for p, s in zip(positions, segments, strict=True)]
    tokens = np.arange(len(segments)) + 7
    inputs = transformers_inputs(Batch(tokens[None], np.array([weights]), np.array([segments]), np.zeros(1)))
    assert {name: array.tolist() for name, array in inputs.items()} == {
        "input_ids": [tokens.tolist()],
        "labels": [np.where(weights, tokens, -100).tolist()],
        "position_ids": [positions],
        "use_cache": False,
    }


def test_fractional_weights_are_refused():
    with pytest.raises(DataError, match="other than 0 and 1"):
        transformers_inputs(Batch(np.ones((1, 2)), np.array([[0, 0.5]]), np.zeros((1, 2)), np.zeros(1)))


def test_a_missing_pytorch_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(DataError, match="needs PyTorch"):
        TorchDataset(None, 8, 1)


@pytest.mark.full
def test_the_dataset_under_real_pytorch(run_with_torch):
    arguments = [str(Path(__file__).with_name("under_pytorch.py")), "-q", "-p", "no:cacheprovider"]
    assert "passed" in run_with_torch(f"import pytest\nif __name__ == '__main__': sys.exit(pytest.main({arguments}))")
