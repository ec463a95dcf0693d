"""The steps of a fine-tuning. Making them reads nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from marin_data import DatasetComponent, LmDataConfig
from marin_sft import PreparedTokenizer
from marin_steps import ArtifactStep, Resources, StepContext

from experiments.runs.training import VOLATILE
from experiments.sft.inputs import BaseModel
from experiments.sft.rows import RowCounts, RowsConfig, TokenizerConfig, encode_and_pack, prepare
from experiments.sft.settings import Settings
from experiments.sft.tuning import Export, Tuned, Tuning, export, fine_tune
from experiments.sft.turns import TurnCheck, TurnCounts, check_turns


@dataclass(frozen=True)
class Stages:
    tokenizer: ArtifactStep[PreparedTokenizer]
    rows: ArtifactStep[RowCounts]
    tuned: ArtifactStep[Tuned]
    model: ArtifactStep[None]
    turns: ArtifactStep[TurnCounts]


def make_stages(
    base: BaseModel,
    chats: Sequence[ArtifactStep[Any]],
    validation: Sequence[ArtifactStep[Any]],
    settings: Settings,
    resources: Resources,
    split_by_core: bool,
) -> Stages:
    """With `split_by_core`, each core takes rows of its own, which suits matrices too small for threads to share."""

    def tokenizer_config(ctx: StepContext) -> TokenizerConfig:
        return TokenizerConfig(ctx.artifact_path(base.step) + "/tokenizer" * base.is_run, ctx.output_path)

    def rows_config(ctx: StepContext) -> RowsConfig:
        train, held_out = (tuple(map(ctx.artifact_path, steps)) for steps in (chats, validation))
        return RowsConfig(train, held_out, ctx.artifact_path(tokenizer), settings.seq_len, ctx.output_path)

    def tuning(ctx: StepContext) -> Tuning:
        cache = DatasetComponent(f"{ctx.artifact_path(rows)}/cache")
        return Tuning(
            base=ctx.artifact_path(base.step),
            base_is_run=base.is_run,
            base_has_chatted=base.has_template,
            tokenizer=ctx.resolved(tokenizer),
            data=LmDataConfig({"chats": cache}, {"chats": 1}, validation=["chats"]),
            counts=ctx.resolved(rows),
            seq_len=settings.seq_len,
            batch_size=settings.batch_size,
            epochs=float(settings.epochs),
            learning_rate=settings.learning_rate,
            output_path=ctx.output_path,
            cores=math.gcd(resources.cpus, settings.batch_size, 4) if split_by_core else 1,
        )

    def export_config(ctx: StepContext) -> Export:
        return Export(ctx.artifact_path(tuned), ctx.artifact_path(tokenizer), ctx.output_path, settings.seq_len)

    def turn_check(ctx: StepContext) -> TurnCheck:
        limits = settings.prompts, settings.max_new_tokens, settings.seq_len
        return TurnCheck(ctx.artifact_path(model), ctx.artifact_path(rows), *limits, ctx.output_path)

    tokenizer = ArtifactStep("sft/tokenizer", "1", prepare, tokenizer_config)
    rows = ArtifactStep("sft/rows", "1", encode_and_pack, rows_config)
    tuned = ArtifactStep("sft/run", "1", fine_tune, tuning, resources=resources, resumable=True, volatile=VOLATILE)
    model = ArtifactStep("sft/model", "1", export, export_config, resources=resources)
    turns = ArtifactStep("sft/turns", "2", check_turns, turn_check, resources=resources, cost=8)
    return Stages(tokenizer, rows, tuned, model, turns)
