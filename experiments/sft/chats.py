"""Packed conversations as the data of a run, and the marker tokens that its base model needs for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_data import DatasetComponent, LmDataConfig
from marin_sft import PreparedTokenizer
from marin_steps import ArtifactStep, StepContext

from experiments.sft.rows import RowCounts, load_encoder

CHATS = "chats"
"""The name of their one source."""


@dataclass(frozen=True)
class Chats:
    tokenizer: ArtifactStep[PreparedTokenizer]
    rows: ArtifactStep[RowCounts]

    def stage_steps(self, steps: int) -> dict[int, Mapping[str, float]]:
        return {}

    def config(self, ctx: StepContext, later: Mapping[int, Mapping[str, float]], run_seed: int) -> LmDataConfig:
        return LmDataConfig({CHATS: DatasetComponent(self.cache_path(ctx, CHATS))}, {CHATS: 1}).reordered(run_seed)

    def cache_path(self, ctx: StepContext, source: str) -> str:
        return f"{ctx.artifact_path(self.rows)}/cache"

    def vocabulary_change(self, ctx: StepContext) -> "AddMarkers":
        return AddMarkers(ctx.resolved(self.tokenizer), ctx.artifact_path(self.tokenizer))


@dataclass(frozen=True)
class AddMarkers:
    """Initialises the embedding of each chat marker that the model lacks or has never learnt."""

    tokenizer: PreparedTokenizer
    folder: str

    def __call__(self, model: Any) -> Any:
        from marin_train import grow_vocabulary

        untrained = load_encoder(self.folder).untrained_markers(model.embedding, model.head)
        fresh_ids = tuple(sorted({*self.tokenizer.new_ids, *untrained}))
        # The end of a turn starts from the model's end of text. From the mean, it takes hundreds of steps to learn.
        end_of_turn, *others = self.tokenizer.stop_ids
        known_ends = [id_ for id_ in others if id_ not in fresh_ids and id_ < model.config.vocab_size]
        like = {end_of_turn: known_ends[0]} if known_ends and end_of_turn in fresh_ids else {}
        return grow_vocabulary(model, self.tokenizer.vocab_size, fresh_ids, like=like)
