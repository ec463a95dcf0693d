"""The search for a mixture's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Annotated, ClassVar

from marin_scaling import (
    CandidateConfig,
    MixtureLimits,
    MixtureProposal,
    MixtureRun,
    ScalingError,
    check_mixture_counts,
    design_mixtures,
    fit_mixture_law,
    next_mixtures,
)
from pydantic import Field

from experiments.errors import LadderError, suggestion
from experiments.runs import Lab, Measured, Round, Rounds, Run, Variant
from experiments.studies.mixture.result import SearchResult
from experiments.studies.study import Expected, State, Study
from experiments.tables import Count, Name, Positive, Seed, Table, Weight, Whole

# None of these depends on `runs`, so raising that repeats the same rounds and adds to them.
_FEWEST_DESIGNED, _MOST_DESIGNED, _ROUND = 8, 64, 4
_FEWEST_MIXTURES = 3
GIVEN, FOUND = "given", "found"
"""The names of the mixture that the sources' weights give, and of the one that the search finds."""


class Search(Table):
    flops: Positive | None = None
    runs: Annotated[Whole, Field(ge=4, le=5000)] = 32
    objective: dict[Name, Weight] = {}
    max_forgetting: dict[Name, Weight] = {}
    pull: Weight = 0.0
    checks: Count = 2
    seed: Seed = 0


class SearchMixture(Study[Search]):
    table = stage = "search"
    changes_later_runs = True
    json_if_not_asked: ClassVar = {"search": None}

    def check(self, state: State) -> None:
        searcher = self._searcher(state)
        searcher.limits(state.available(searcher.variant))
        scoring = searcher.variant.scoring
        losses = len(scoring.sources) + len(scoring.tasks.keys() & searcher.objective)
        try:
            check_mixture_counts(self.settings.runs, len(searcher.variant.data.weights), losses)
        except ScalingError as error:
            raise LadderError(f"search: {error} Each source under `validation` is one loss.") from error
        for name in self.settings.max_forgetting:
            if searcher.variant.recipe.base is None:
                raise LadderError("search.max_forgetting: without `init` there is nothing to forget.")
            if name not in scoring.sources:
                hint = suggestion(name, scoring.sources)
                raise LadderError(f"search.max_forgetting: {name!r} is not a scored source. {hint}")

    def expected(self, state: State) -> Expected:
        searcher = self._searcher(state)
        count = self.settings.runs + 2 * self.settings.checks
        runs = searcher.first_runs(state.available(searcher.variant))
        note = f"The search takes {count} runs of {searcher.flops:.3g} FLOPs in all, its checks included."
        return Expected([(searcher.variant, run) for run in runs], [note])

    def rounds(self, lab: Lab, state: State) -> Rounds[State]:
        searcher = self._searcher(state)
        result = yield from searcher.search(lab, state.available(searcher.variant))
        variants = [
            replace(_mixed(each, result.found.weights), max_losses=result.max_losses) if each.mixture == FOUND else each
            for each in state.variants
        ]
        return state.adding(result, variants=tuple(variants))

    def _searcher(self, state: State) -> "Searcher":
        scope, sources = state.scope, state.variants[0].data.corpus.sources
        given = _mixed(state.variants[0], {name: s.weight for name, s in sources.items() if s.weight is not None})
        hundredth_of_target = float(f"{scope.largest_target_flops(given) / 100:.1g}")
        flops = self.settings.flops or min(scope.budgets, default=hundredth_of_target)
        return Searcher(given, self.settings, flops, scope.longest_tokens(given))


@dataclass(frozen=True)
class Searcher:
    """`variant` has the given weights. Every source that they name is searched, even at a weight of zero."""

    variant: Variant
    settings: Search
    flops: float
    longest_tokens: float
    """Of the run that the mixture is for, or 0 if there is none but the proxies."""

    @property
    def target_tokens(self) -> float:
        return max(self.longest_tokens, self.proxy.tokens)

    @cached_property
    def proxy(self) -> CandidateConfig:
        """One model for all proxies, which therefore share a compilation."""
        if not (likeliest := self.variant.recipe.likeliest(self.flops, 1)):
            raise LadderError(f"search.flops: the recipe has no model for {self.flops:g} FLOPs.")
        return likeliest[0]

    @cached_property
    def objective(self) -> dict[str, float]:
        scoring, given = self.variant.scoring, self.settings.objective
        for name in given:
            if (name in scoring.sources) == (name in scoring.tasks):
                known = [*scoring.sources, *scoring.tasks]
                raise LadderError(
                    f"search.objective: {name!r} must be one scored source or task. {suggestion(name, known)}"
                )
        if given and not any(given.values()):
            raise LadderError("search.objective: no weight is above zero.")
        unlimited = [name for name in scoring.sources if name not in self.settings.max_forgetting]
        return given or dict.fromkeys(unlimited or scoring.sources, 1.0)

    def limits(self, available: Mapping[str, int]) -> MixtureLimits:
        """Raises if no mixture meets them. A source whose size is not `available` yet has no limit on its epochs."""
        sources = {name: self.variant.data.corpus.sources[name] for name in self.variant.data.weights}
        data, first_share = self.variant.data, min(self.variant.data.stages, default=1)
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
                given=dict(self.variant.data.weights),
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
        count = min(max(_FEWEST_DESIGNED, 2 * len(self.variant.data.weights) + 2), _MOST_DESIGNED, settings.runs)
        mixtures = design_mixtures(self.limits(available), count, seed=settings.seed)
        if len(mixtures) < _FEWEST_MIXTURES:
            raise LadderError("search: min_share, max_share and max_epochs leave no choice of mixture. Loosen them.")
        return [self._run(weights, available, "proxy", settings.seed) for weights in mixtures]

    def search(self, lab: Lab, available: Mapping[str, int]) -> Rounds[SearchResult]:
        settings, max_losses = self.settings, (yield from self._max_losses(lab))
        limits = replace(self.limits(available), max_losses=max_losses)
        tasks = {name: task for name, task in self.variant.scoring.tasks.items() if name in self.objective}
        scoring = replace(self.variant.scoring, tasks=tasks)
        measured: list[Measured] = []
        runs = self.first_runs(available)
        while True:
            measured += yield from lab.measuring("Proxies", runs[: settings.runs - len(measured)], scoring)
            evidence = {"runs": self._table(measured), "limits": limits, "objective": self.objective}
            if len(measured) >= settings.runs or not runs:
                break
            mixtures = yield from lab.deciding(
                "Choose the next mixtures",
                "search/next",
                choose_next,
                **evidence,
                seed=settings.seed,
                round_size=_ROUND,
            )
            runs = [self._run(weights, available, "proxy", settings.seed) for weights in mixtures]
        found = yield from lab.deciding(
            "Fit the mixture's law", "search/found", propose, **evidence, pull=settings.pull
        )

        # The law has fitted the noise of the proxies' seed, so the check takes other seeds.
        seeds = range(settings.seed + 1, settings.seed + 1 + settings.checks)
        runs = [
            self._run(weights, available, "check", seed) for weights in (limits.given, found.weights) for seed in seeds
        ]
        checks = yield from lab.measuring("Check the found mixture", runs, scoring)
        given_loss, found_loss = (
            fmean(map(self._objective, side)) for side in (checks[: len(seeds)], checks[len(seeds) :])
        )
        return SearchResult(found, 1 - found_loss / given_loss, [*measured, *checks], max_losses)

    def _max_losses(self, lab: Lab) -> Rounds[dict[str, float]]:
        if not (allowed := self.settings.max_forgetting):
            return {}
        scoring = self.variant.scoring
        step = lab.scores_before(self.variant.any_run(), scoring)
        yield Round("Score the base model", steps=[step])
        before = lab.result(step).sources
        return {name: getattr(before[name], scoring.metric) * (1 + share) for name, share in allowed.items()}

    def _run(self, weights: Mapping[str, float], available: Mapping[str, int], role: str, seed: int) -> Run:
        """Each source is cut down as the run is, so that it repeats as often as it will in the target."""
        shrink, seq_len = self.proxy.tokens / self.target_tokens, self.variant.recipe.seq_len
        cut = {
            name: max(seq_len, round(size * shrink)) for name, size in available.items() if size < self.target_tokens
        }
        # With one order of rows for all, two proxies differ by their weights and by little else.
        data = replace(self.variant.data, weights=weights, unique_tokens=cut, seed=seed)
        return replace(self.variant, name="search", data=data).run(self.proxy, role, budget=self.flops, seed=seed)

    def _losses(self, measured: Measured) -> dict[str, float]:
        scoring, scores = self.variant.scoring, measured.scores.sources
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


def choose_next(
    runs: Sequence[MixtureRun], limits: MixtureLimits, objective: dict[str, float], seed: int, round_size: int
) -> list[dict[str, float]]:
    return next_mixtures(runs, limits, round_size, objective, seed=seed)


def propose(
    runs: Sequence[MixtureRun], limits: MixtureLimits, objective: dict[str, float], pull: float
) -> MixtureProposal:
    return fit_mixture_law(runs).propose(limits, objective, pull=pull)


def _mixed(variant: Variant, weights: Mapping[str, float]) -> Variant:
    return replace(variant, data=replace(variant.data, weights=dict(weights)))
