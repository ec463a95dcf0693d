"""The search for a mixture's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Annotated

from marin_scaling import CandidateConfig, MixtureLimits, MixtureProposal, MixtureRun, ScalingError, design_mixtures
from pydantic import Field

from experiments.errors import LadderError, suggestion
from experiments.runs import Arm, Lab, Measured, Rounds, Run
from experiments.studies.mixture.decisions import Evidence, choose_next, propose
from experiments.tables import Count, Name, Positive, Seed, Table, Weight, Whole

# Neither depends on `runs`, so raising that repeats the same rounds and adds to them.
_FEWEST_DESIGNED, _MOST_DESIGNED, _ROUND = 8, 64, 4
_FEWEST_MIXTURES = 3


class Search(Table):
    flops: Positive | None = None
    runs: Annotated[Whole, Field(ge=4, le=5000)] = 32
    objective: dict[Name, Weight] = {}
    pull: Weight = 0.0
    checks: Count = 2
    seed: Seed = 0


@dataclass(frozen=True)
class Searched:
    found: MixtureProposal
    checked_gain: float
    """The share of the given mixture's objective that the found one saved, in runs of their own."""

    @property
    def remarks(self) -> str:
        relation = "better" if self.checked_gain > 0 else "WORSE"
        return (
            f"In runs of their own, with new seeds, it was {abs(self.checked_gain):.2%} {relation} than the given one."
        )


@dataclass(frozen=True)
class Searcher:
    """`arm` has the given weights. Every source that they name is searched, even at a weight of zero."""

    arm: Arm
    settings: Search
    flops: float
    longest_tokens: float
    """Of the run that the mixture is for, or 0 if there is none but the proxies."""

    @property
    def target_tokens(self) -> float:
        return max(self.longest_tokens, self.proxy.tokens)

    def check(self) -> None:
        """Raises what can be known before the sources are tokenized."""
        self.limits({})
        self.objective  # noqa: B018

    @cached_property
    def proxy(self) -> CandidateConfig:
        """One model for all proxies, which therefore share a compilation."""
        if not (likeliest := self.arm.recipe.likeliest(self.flops, 1)):
            raise LadderError(f"search.flops: the recipe has no model for {self.flops:g} FLOPs.")
        return likeliest[0]

    @cached_property
    def objective(self) -> dict[str, float]:
        scoring, given = self.arm.scoring, self.settings.objective
        for name in given:
            if (name in scoring.sources) == (name in scoring.tasks):
                known = [*scoring.sources, *scoring.tasks]
                raise LadderError(
                    f"search.objective: {name!r} must be one scored source or task. {suggestion(name, known)}"
                )
        if given and not any(given.values()):
            raise LadderError("search.objective: no weight is above zero.")
        return given or dict.fromkeys(scoring.sources, 1.0)

    def limits(self, available: Mapping[str, int]) -> MixtureLimits:
        """Raises if no mixture meets them. A source whose size is not `available` yet has no limit on its epochs."""
        sources = {name: self.arm.data.corpus.sources[name] for name in self.arm.data.weights}
        data, first_share = self.arm.data, min(self.arm.data.stages, default=1)
        total = sum(data.weights.values())
        # Only the first stage is searched. The later ones use up some of each source's epochs.
        later = {name: data.shares.get(name, 0) - first_share * data.weights[name] / total for name in sources}
        epochs_left = {
            name: source.max_epochs - (later[name] * self.target_tokens / available[name] if data.stages else 0)
            for name, source in sources.items()
            if source.max_epochs and available.get(name)
        }
        try:
            return MixtureLimits(
                given=dict(self.arm.data.weights),
                floors={name: source.min_share for name, source in sources.items() if source.min_share is not None},
                caps={name: source.max_share for name, source in sources.items() if source.max_share is not None},
                source_tokens={name: available[name] for name in sources if name in available},
                target_tokens=first_share * self.target_tokens,
                max_epochs=epochs_left,
            )
        except ScalingError as error:
            raise LadderError(f"search: {error} The limits are min_share, max_share and max_epochs.") from error

    def first_runs(self, available: Mapping[str, int]) -> list[Run]:
        """Designed to cover the mixtures that the limits allow."""
        settings = self.settings
        count = min(max(_FEWEST_DESIGNED, 2 * len(self.arm.data.weights) + 2), _MOST_DESIGNED, settings.runs)
        mixtures = design_mixtures(self.limits(available), count, seed=settings.seed)
        if len(mixtures) < _FEWEST_MIXTURES:
            raise LadderError("search: min_share, max_share and max_epochs leave no choice of mixture. Loosen them.")
        return [self._run(weights, available, "proxy", settings.seed) for weights in mixtures]

    def search(self, lab: Lab, available: Mapping[str, int]) -> Rounds[tuple[Searched, list[Measured]]]:
        settings, limits = self.settings, self.limits(available)
        tasks = {name: task for name, task in self.arm.scoring.tasks.items() if name in self.objective}
        scoring = replace(self.arm.scoring, tasks=tasks)
        measured: list[Measured] = []
        runs = self.first_runs(available)
        while True:
            measured += yield from lab.measuring("Proxies", runs[: settings.runs - len(measured)], scoring)
            evidence = Evidence(self._table(measured), limits, self.objective, settings.pull, settings.seed, _ROUND)
            if len(measured) >= settings.runs or not runs:
                break
            mixtures = yield from lab.deciding("Choose the next mixtures", "search/next", choose_next, evidence)
            runs = [self._run(weights, available, "proxy", settings.seed) for weights in mixtures]
        found = yield from lab.deciding("Fit the mixture's law", "search/found", propose, evidence)

        # Other seeds than the proxies', whose luck the law has learnt.
        seeds = range(settings.seed + 1, settings.seed + 1 + settings.checks)
        runs = [
            self._run(weights, available, "check", seed) for weights in (limits.given, found.weights) for seed in seeds
        ]
        checks = yield from lab.measuring("Check the found mixture", runs, scoring)
        given_loss, found_loss = (
            fmean(map(self._objective, side)) for side in (checks[: len(seeds)], checks[len(seeds) :])
        )
        return Searched(found, 1 - found_loss / given_loss), [*measured, *checks]

    def _run(self, weights: Mapping[str, float], available: Mapping[str, int], role: str, seed: int) -> Run:
        """Each source is cut down as the run is, so that it repeats as often as it will in the target."""
        shrink, seq_len = self.proxy.tokens / self.target_tokens, self.arm.recipe.seq_len
        cut = {
            name: max(seq_len, round(size * shrink)) for name, size in available.items() if size < self.target_tokens
        }
        # With one order of rows for all, two proxies differ by their weights and by little else.
        data = replace(self.arm.data, weights=weights, unique_tokens=cut, seed=seed)
        return replace(self.arm, name="search", data=data).run(self.proxy, role, budget=self.flops, seed=seed)

    def _losses(self, measured: Measured) -> dict[str, float]:
        scoring, scores = self.arm.scoring, measured.scores.sources
        losses = {name: getattr(scores[name], scoring.metric) for name in scoring.sources if name in scores}
        return losses | {name: score.bits_per_byte for name, score in measured.tasks.items()}

    def _objective(self, measured: Measured) -> float:
        losses = self._losses(measured)
        return fmean([losses.get(name, float("nan")) for name in self.objective], list(self.objective.values()))

    def _table(self, measured: Sequence[Measured]) -> tuple[MixtureRun, ...]:
        finished = [each for each in measured if not each.result.divergence]
        if 2 * len(finished) < len(measured):
            raise LadderError("Most proxies diverged. Lower `learning_rate` and `adam_lr` in recipe.overrides.")
        return tuple(MixtureRun(dict(each.run.data.weights), self._losses(each)) for each in finished)
