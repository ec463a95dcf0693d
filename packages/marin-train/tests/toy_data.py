"""Small, learnable rows, and a model that suits them."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from marin_train import AdamH, MeshConfig, ModelConfig, TrainConfig

MODEL = ModelConfig(vocab_size=37, hidden_dim=16, num_layers=2, num_heads=4, num_kv_heads=2, head_dim=4, mlp_dim=24)
ONE_DEVICE = MeshConfig(1, 1, 1)
CONFIG = TrainConfig(
    MODEL, AdamH(0.03, 0.02), batch_size=8, steps=12, z_loss=1e-3, compute_dtype="float32", mesh=ONE_DEVICE
)


class Rows(NamedTuple):
    tokens: np.ndarray
    loss_weight: np.ndarray
    segment_ids: np.ndarray


@dataclass(frozen=True)
class CountingRows:
    """Documents that count upwards from a random token, with fractional weights and some padding."""

    seed: int = 0
    seq_len: int = 16
    vocab_size: int = 37
    num_rows: int = 0
    num_bytes: int = 0
    validation: dict = field(default_factory=dict)
    reads: list = field(default_factory=list)

    def rows(self, start, stop):
        self.reads.append((start, stop))
        return Rows(*map(np.stack, zip(*map(self._row, range(start, stop)), strict=True)))

    def identity(self, rows):
        return f"{self.seed}/{self.seq_len}/{rows}"

    def _row(self, index):
        rng = np.random.default_rng([self.seed, index])
        segments = np.cumsum(rng.random(self.seq_len) < 0.15, dtype=np.int32)
        tokens = (
            rng.integers(self.vocab_size, size=self.seq_len + 1)[segments] + np.arange(self.seq_len)
        ) % self.vocab_size
        weights = rng.choice(np.float32([0, 0.5, 1, 1]), self.seq_len)
        end = self.seq_len - rng.integers(3)
        segments[end:], weights[end:] = -1, 0
        return tokens.astype(np.int32), weights, segments


def toy_data(**changes):
    validation = {
        "long": CountingRows(101, num_rows=19, num_bytes=400),
        "short": CountingRows(102, num_rows=3, num_bytes=50),
    }
    return replace(CountingRows(validation=validation), **changes)


def logged(folder, key="train/loss"):
    records = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [record[key] for record in records if key in record]
