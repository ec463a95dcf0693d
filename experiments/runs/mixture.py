"""The data of a run: which sources it reads, in what shares, and when the shares change."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from marin_data import LmDataConfig, mixture
from marin_steps import ArtifactStep, StepContext
from pydantic import AfterValidator, Field

from experiments.errors import LadderError, suggestion
from experiments.runs.corpus import Corpus
from experiments.tables import Name, Table, Weight, distinct

Weights = Mapping[str, float]


class Stage(Table):
    """In a ladder file: from the share `at` of each run on, `weights` replace those before."""

    at: Annotated[float, Field(gt=0, lt=1)]
    weights: dict[Name, Weight]


def _in_order(stages: list[Stage]) -> list[Stage]:
    distinct([stage.at for stage in stages])
    return sorted(stages, key=lambda stage: stage.at)


Stages = Annotated[list[Stage], Field(max_length=100), AfterValidator(_in_order)]


@dataclass(frozen=True)
class Mixture:
    corpus: Corpus
    weights: Weights = field(hash=False)
    """By the name of a source. Only ratios matter."""
    stages: Mapping[float, Weights] = field(default_factory=dict, hash=False)
    """From each share of the run on, the weights that replace those before."""
    unique_tokens: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Read only this much of each source named, in place of the source's own limit."""
    seed: int | None = None
    """Fixes the order of the rows for every run. By default it follows from the first weights and the run's seed."""

    def __post_init__(self) -> None:
        for names in (self.weights, self.unique_tokens, *self.stages.values()):
            for name in names.keys() - self.corpus.sources.keys():
                raise LadderError(f"There is no source {name!r}. {suggestion(name, self.corpus.sources)}")
        for share in self.stages:
            if not 0 < share < 1:
                raise LadderError(f"A stage starts at a share of the run between 0 and 1, and not at {share!r}.")

    @property
    def sources(self) -> list[str]:
        """Those that some stage trains on."""
        stages = [self.weights, *self.stages.values()]
        return [name for name in self.corpus.sources if any(weights.get(name) for weights in stages)]

    @property
    def shares(self) -> dict[str, float]:
        """Of the whole run."""
        starts = sorted(self.stages)
        shares = dict.fromkeys(self.sources, 0.0)
        for start, end in zip([0, *starts], [*starts, 1], strict=True):
            weights = self.stages[start] if start else self.weights
            total = sum(weights.values())
            for name in shares:
                shares[name] += (end - start) * weights.get(name, 0) / total
        return shares

    def stage_steps(self, steps: int) -> dict[int, Weights]:
        """The first step of each later stage, in a run of `steps`."""
        starts = {min(max(1, round(share * steps)), steps - 1): self.stages[share] for share in sorted(self.stages)}
        if len(starts) < len(self.stages) or 0 in starts:
            raise LadderError(f"A run of {steps} steps is too short for stages at {sorted(self.stages)} of it.")
        return starts

    def config(self, ctx: StepContext, later: Mapping[int, Weights], run_seed: int) -> LmDataConfig:
        """marin-data's mixture, with the `later` weights from each row number on."""
        corpus = self.corpus

        def by_cache(weights: Weights) -> dict[ArtifactStep[None], float]:
            return {corpus.caches[name]: weight for name, weight in weights.items() if weight}

        read = {name for weights in (self.weights, *later.values()) for name, weight in weights.items() if weight}
        limits = {name: self.unique_tokens.get(name, corpus.sources[name].unique_tokens) for name in read}
        config = mixture(
            ctx,
            train=by_cache(self.weights),
            schedule={row: by_cache(weights) for row, weights in later.items()},
            unique_tokens={corpus.caches[name]: limit for name, limit in limits.items() if limit},
            seed=self.seed,
        )
        return config.reordered(run_seed) if self.seed is None else config

    def cache_path(self, ctx: StepContext, source: str) -> str:
        return ctx.artifact_path(self.corpus.caches[source])

    def vocabulary_change(self, ctx: StepContext) -> None:
        """Text is read with the base model's own tokenizer."""
