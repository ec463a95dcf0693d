"""Fine-tuning a base model on packed rows, and exporting the result."""

import math
from dataclasses import dataclass, field
from typing import Any

from marin_data import LmDataConfig
from marin_sft import PreparedTokenizer
from marin_steps import current_step

from experiments.runs.devices import claim_devices
from experiments.runs.watching import Watcher
from experiments.sft.rows import RowCounts, load_encoder

_EXECUTION = {"fingerprint": "never"}


@dataclass(frozen=True)
class Tuning:
    base: str
    base_is_run: bool
    base_has_chatted: bool
    """Whether it has a chat template. This decides nothing, but it is in stored fingerprints."""
    tokenizer: PreparedTokenizer
    data: LmDataConfig
    counts: RowCounts
    seq_len: int
    batch_size: int
    epochs: float
    learning_rate: float
    output_path: str
    cores: int = field(default=1, metadata=_EXECUTION)


@dataclass(frozen=True)
class Tuned:
    steps: int
    loss_before: float
    loss_after: float
    """Nats for each supervised token of the held-out conversations."""
    fresh_ids: tuple[int, ...] | None = None
    """The markers whose rows were initialised. None in a result from when the defaults were fixed."""
    divergence: str | None = None


@dataclass(frozen=True)
class Export:
    run: str
    tokenizer: str
    folder: str
    seq_len: int = field(metadata=_EXECUTION)
    """The run's own fingerprint covers it."""


def fine_tune(config: Tuning) -> Tuned:
    claim_devices(config.cores)
    from marin_train import AdamW, Cosine, Diverged, TrainConfig, evaluate, train

    model, fresh_ids = _with_markers(config)
    here, steps = current_step(), math.ceil(config.epochs * config.counts.rows / config.batch_size)
    data = config.data.open(config.seq_len, total_rows=steps * config.batch_size)
    before = evaluate(model, data.validation).loss
    optimizer = AdamW(config.learning_rate, weight_decay=0, schedule=Cosine(warmup=0.05))
    training = TrainConfig(model.config, optimizer, config.batch_size, steps)
    with Watcher(steps, None, training) as watcher:
        try:
            after = train(
                training, data, config.output_path, model, watcher, progress=False, should_stop=lambda: here.stopping
            ).evaluation
        except Diverged as error:
            return Tuned(steps, before, math.nan, fresh_ids, _cause(error))
    assert after is not None, "Some conversations are always held out."
    return Tuned(steps, before, after.loss, fresh_ids)


def export(config: Export) -> None:
    from marin_train import load_model, save_hf

    model = load_model(config.run, finished=True)
    declared = getattr(model.config, "max_positions", None) or 0
    save_hf(model, config.folder, tokenizer=config.tokenizer, context_length=max(declared, config.seq_len))


def _with_markers(config: Tuning) -> tuple[Any, tuple[int, ...]]:
    from marin_train import grow_vocabulary, load_hf, load_model

    base, tokenizer = load_model(config.base) if config.base_is_run else load_hf(config.base), config.tokenizer
    untrained = load_encoder(config.data.tokenizer).untrained_markers(base.embedding, base.head)
    fresh_ids = tuple(sorted({*tokenizer.new_ids, *untrained}))
    # From the mean of all rows, a large model needs hundreds of steps to learn to stop.
    end_of_turn, *others = tokenizer.stop_ids
    earlier_ends = [id_ for id_ in others if id_ not in fresh_ids and id_ < base.config.vocab_size]
    like = {end_of_turn: earlier_ends[0]} if earlier_ends and end_of_turn in fresh_ids else {}
    return grow_vocabulary(base, tokenizer.vocab_size, fresh_ids, like=like), fresh_ids


def _cause(error: Exception) -> str:
    """The trainer's first sentence, without its advice, which names no flag."""
    return str(error).partition(". ")[0].removeprefix("Training diverged").strip(":. ")
