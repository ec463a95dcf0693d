"""Fine-tuning a base model on packed rows, and exporting the result."""

import math
from dataclasses import dataclass

from marin_data import LmDataConfig
from marin_sft import PreparedTokenizer
from marin_steps import current_step

from experiments.sft.rows import RowCounts


@dataclass(frozen=True)
class Tuning:
    base: str
    base_is_run: bool
    base_has_chatted: bool
    tokenizer: PreparedTokenizer
    data: LmDataConfig
    counts: RowCounts
    seq_len: int
    batch_size: int
    epochs: float
    learning_rate: float
    output_path: str


@dataclass(frozen=True)
class Tuned:
    steps: int
    loss_before: float
    loss_after: float
    """Nats for each supervised token of the held-out conversations."""


@dataclass(frozen=True)
class Export:
    run: str
    tokenizer: str
    folder: str


def fine_tune(config: Tuning) -> Tuned:
    from marin_train import AdamW, Cosine, TrainConfig, evaluate, grow_vocabulary, load_hf, load_model, train

    tokenizer, here = config.tokenizer, current_step()
    untrained = tokenizer.new_ids if config.base_has_chatted else tokenizer.marker_ids
    base = load_model(config.base) if config.base_is_run else load_hf(config.base)
    # From the mean of all rows, a large model needs hundreds of steps to learn to stop.
    end_of_turn, *earlier_ends = tokenizer.stop_ids
    like = {end_of_turn: earlier_ends[0]} if earlier_ends and end_of_turn in untrained else {}
    model = grow_vocabulary(base, tokenizer.vocab_size, untrained, like=like)
    del base

    steps = math.ceil(config.epochs * config.counts.rows / config.batch_size)
    data = config.data.open(config.seq_len, total_rows=steps * config.batch_size)
    before = evaluate(model, data.validation)
    optimizer = AdamW(config.learning_rate, weight_decay=0, schedule=Cosine(warmup=0.05))
    after = train(
        TrainConfig(model.config, optimizer, config.batch_size, steps),
        data,
        config.output_path,
        initial_model=model,
        callback=lambda metrics: here.progress(metrics["step"] / steps),
        progress=False,
    ).evaluation
    assert after is not None, "Some conversations are always held out."
    return Tuned(steps, before.loss, after.loss)


def export(config: Export) -> None:
    from marin_train import load_model, save_hf

    save_hf(load_model(config.run), config.folder, tokenizer=config.tokenizer)
