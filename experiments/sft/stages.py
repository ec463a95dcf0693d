"""The steps of a fine-tuning, and what they found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from marin_data import DatasetComponent, LmDataConfig
from marin_steps import ArtifactStep, Resources, StepContext

from experiments.runs import Lab, Round
from experiments.runs.training import VOLATILE
from experiments.sft.inputs import BaseModel
from experiments.sft.rows import RowCounts, RowsConfig, TokenizerConfig, encode_and_pack, prepare
from experiments.sft.tuning import Export, Tuned, Tuning, export, fine_tune
from experiments.sft.turns import TurnCheck, TurnCounts, check_turns


@dataclass(frozen=True)
class Settings:
    seq_len: int = 2048
    batch_size: int = 8
    epochs: float = 1
    learning_rate: float = 1e-4
    prompts: int = 200
    max_new_tokens: int = 256


# A tiny model has little to forget, and has seen neither a chat nor a long row.
FOR_TINY_MODEL = {"batch_size": 4, "learning_rate": 4e-3}
# The built-in chats are short, and all alike.
FOR_BUILT_IN_CHATS = {"seq_len": 640, "epochs": 0.6, "max_new_tokens": 128}


@dataclass(frozen=True)
class SftOutcome:
    model: str
    replies: str
    built: int
    cached: int
    data: RowCounts
    tuned: Tuned
    turns: TurnCounts


def run_sft(
    base: BaseModel,
    chats: Sequence[ArtifactStep[Any]],
    validation: Sequence[ArtifactStep[Any]],
    settings: Settings,
    resources: Resources,
    lab: Lab,
) -> SftOutcome:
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
            base_has_chatted=base.has_chatted,
            tokenizer=ctx.resolved(tokenizer),
            data=LmDataConfig({"chats": cache}, {"chats": 1}, validation=["chats"]),
            counts=ctx.resolved(rows),
            seq_len=settings.seq_len,
            batch_size=settings.batch_size,
            epochs=float(settings.epochs),
            learning_rate=settings.learning_rate,
            output_path=ctx.output_path,
        )

    def export_config(ctx: StepContext) -> Export:
        return Export(ctx.artifact_path(tuned), ctx.artifact_path(tokenizer), ctx.output_path)

    def turn_check(ctx: StepContext) -> TurnCheck:
        limits = settings.prompts, settings.max_new_tokens, settings.seq_len
        return TurnCheck(ctx.artifact_path(model), ctx.artifact_path(rows), *limits, ctx.output_path)

    tokenizer = ArtifactStep("sft/tokenizer", "1", prepare, tokenizer_config)
    rows = ArtifactStep("sft/rows", "1", encode_and_pack, rows_config)
    tuned = ArtifactStep(
        "sft/run", "1", fine_tune, tuning, resources=resources, resumable=True, volatile=VOLATILE, cost=40
    )
    model = ArtifactStep("sft/model", "1", export, export_config, resources=resources)
    turns = ArtifactStep("sft/turns", "1", check_turns, turn_check, resources=resources, cost=8)

    with lab.working():
        lab.build(Round("Fine-tuning", steps=[rows, tuned, model, turns]))
    runner = lab.runner
    return SftOutcome(
        model=model.path(runner.prefix),
        replies=f"{turns.path(runner.prefix)}/replies.jsonl",
        built=lab.built,
        cached=lab.cached,
        data=runner.result(rows),
        tuned=runner.result(tuned),
        turns=runner.result(turns),
    )
