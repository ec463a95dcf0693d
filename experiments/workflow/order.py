"""The order of a ladder file's studies: search, tune, sweep, forecast, compare, and train the targets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from marin_scaling import Comparison, IsoFlopRecord, VariantComparison, compare_labels, compare_variants
from marin_steps import ArtifactStep

from experiments.errors import LadderError
from experiments.runs import Arm, Corpus, Lab, Measured, Round, Rounds, Run, together
from experiments.runs.census import Census, census_step
from experiments.studies.ladder.climb import check_climb
from experiments.studies.ladder.study import LadderStudy
from experiments.studies.ladder.sweep import check_budgets, grid_runs
from experiments.studies.ladder.targets import Targets, expected_candidate
from experiments.studies.mixture.study import Searched, Searcher
from experiments.studies.tuning.study import Tuner, Tuning
from experiments.workflow.arms import Arms
from experiments.workflow.settings import Ladder

Until = Literal["search", "tune", "forecast"]


@dataclass(frozen=True)
class Contest:
    swept: tuple[IsoFlopRecord, ...]
    with_laws: tuple[IsoFlopRecord, ...]
    baseline: str
    budgets: tuple[float, ...]
    targets: tuple[float, ...]


@dataclass(frozen=True)
class Verdicts:
    variants: dict[str, VariantComparison]
    by_law: tuple[Comparison, ...]


def judge(contest: Contest) -> Verdicts:
    variants = compare_variants(contest.swept, contest.baseline, contest.targets)
    are_several = len({record.label for record in contest.with_laws}) > 1
    by_law = compare_labels(contest.with_laws, sorted({*contest.budgets, *contest.targets})) if are_several else ()
    return Verdicts(variants, tuple(by_law))


class Workflow:
    """Making one checks the file and builds nothing. Its attributes hold what has been found so far."""

    def __init__(self, ladder: Ladder, lab: Lab) -> None:
        self.ladder, self.lab = ladder, lab
        self.makers = Arms(ladder, self._vocab_size)
        self.arms = self.makers.make()
        self.budgets = [] if ladder.sweep.table else ladder.budgets
        self.targets = Targets(ladder.targets, ladder.seeds, ladder.hardware, len(self.arms))
        self.censuses: dict[Corpus, Census] = {}
        self.searched: Searched | None = None
        self.proxies: list[Measured] = []
        self.tunings: list[Tuning] = []
        self.studies: list[LadderStudy] = []
        self.verdicts = Verdicts({}, ())
        for arm in self.arms:
            with self.makers.blaming(arm.name):
                check_budgets(arm, self.budgets)
                self.targets.check(arm)
                check_climb(arm, self.budgets, ladder.sweep, self.targets.largest_flops(arm))
                if ladder.tune:
                    self.tuner(arm).probes(arm)
        self.searcher = self._searcher()

    @property
    def measured(self) -> list[Measured]:
        """Every finished run, in the order of the studies."""
        tuning_runs = [each for tuning in self.tunings for each in tuning.measured]
        return [*self.proxies, *tuning_runs, *(each for study in self.studies for each in study.measured)]

    @property
    def overlaps(self) -> list[str]:
        return list(dict.fromkeys(note for census in self.censuses.values() for note in census.notes))

    def up_to_the_forecast(self, until: Until | None = None) -> Rounds[None]:
        ladder, lab = self.ladder, self.lab
        # A forecast from a table needs no text.
        if self.budgets or ladder.search or (ladder.targets and not (ladder.sweep.table and until)):
            yield from self._counting()
        if self.searcher:
            self.searched, self.proxies = yield from self.searcher.search(lab, self.available(self.searcher.arm))
            self.arms = self.makers.make(self.searched.found.weights)
        if until == "search":
            return
        if ladder.tune:
            self.tunings = yield from together(self.tuner(arm).tune(lab, arm) for arm in self.arms)
            self.arms = [tuning.arm for tuning in self.tunings]
        if until == "tune":
            return
        self.studies = [LadderStudy(lab, arm, self.budgets, ladder.sweep, self.targets) for arm in self.arms]
        yield from together(study.sweeping() for study in self.studies)
        yield from together(s.forecasting(self.available(s.arm), s is self.studies[0]) for s in self.studies)
        yield from self._judging()

    def the_targets(self) -> Rounds[None]:
        yield from together(study.training() for study in self.studies)

    def everything(self) -> Rounds[None]:
        yield from self.up_to_the_forecast()
        yield from self.the_targets()

    def expected_runs(self, arms: list[Arm] | None = None) -> Iterator[tuple[Arm, Run]]:
        """The first runs of each study, if the results before it are as the recipe expects."""
        if self.searcher:
            yield from ((self.searcher.arm, run) for run in self.searcher.first_runs(self.available(self.searcher.arm)))
        for arm in arms or self.arms:
            tuning = self.tuner(arm).first_runs(arm) if self.ladder.tune else []
            runs = [*tuning, *grid_runs(arm, self.budgets, self.ladder.sweep), *self.targets.expected_runs(arm)]
            yield from ((arm, run) for run in runs)

    def available(self, arm: Arm) -> dict[str, int]:
        """The tokens of each source, once it is tokenized."""
        corpus = arm.data.corpus
        if corpus in self.censuses:
            return self.censuses[corpus].available(corpus)
        swept = [each for study in self.studies if study.arm.name == arm.name for each in study.sweep[:1]]
        return {use.source: use.available_tokens for each in swept for use in each.result.sources}

    def is_tokenized(self) -> bool:
        corpora = self.makers.corpora.values()
        return all(self.lab.is_finished(cache) for corpus in corpora for cache in corpus.caches.values())

    def tuner(self, arm: Arm) -> Tuner:
        ladder = self.ladder
        assert ladder.tune
        runs = grid_runs(arm, self.budgets, ladder.sweep) or self.targets.expected_runs(arm)
        budgets = self.budgets or [run.flops for run in runs]
        return Tuner(ladder.tune, budgets, sum(run.flops for run in runs), ladder.sweep.all_seeds[0])

    def longest_tokens(self, arm: Arm) -> float:
        """Of the largest target, or else of the largest budget's likeliest model."""
        sizes = [expected_candidate(arm, target) for target in self.ladder.targets]
        sizes = sizes or [size for budget in self.budgets for size in arm.recipe.likeliest(budget, 1)]
        return max((size.tokens for size in sizes), default=0)

    def excess_epochs(self, arm: Arm, available: dict[str, int]) -> Iterator[str]:
        """The search keeps within `max_epochs` by itself, so this is about weights that the file gives."""
        tokens = self.longest_tokens(arm)
        for name, share in arm.data.shares.items():
            limit = arm.data.corpus.sources[name].max_epochs or math.inf
            if name in available and (epochs := share * tokens / max(1, available[name])) > limit:
                yield (
                    f"sources.{name}.max_epochs: the weights of {arm.name!r} read it at least {epochs:,.3g} times in "
                    f"{tokens:,.0f} tokens, and the limit is {limit:g}. Lower its weight, add text, or raise the limit."
                )

    def check_limits(self, available: dict[Corpus, dict[str, int]]) -> None:
        if faults := [fault for arm in self.arms for fault in self.excess_epochs(arm, available[arm.data.corpus])]:
            raise LadderError("\n".join({fault.partition(":")[0]: fault for fault in reversed(faults)}.values()))
        if self.searcher:
            self.searcher.limits(available[self.searcher.arm.data.corpus])

    def _counting(self) -> Rounds[None]:
        ladder, corpora = self.ladder, list(self.makers.corpora.values())
        scoring = self.arms[0].scoring
        censuses = [census_step(corpus, ladder.trained, scoring, ladder.count_overlap) for corpus in corpora]
        if not all(map(self.lab.is_finished, censuses)) and self._has_swept_without_its_caches():
            return
        sizes: list[ArtifactStep[Any]] = [corpus.size_step() for corpus in corpora if not corpus.settings.own_size]
        yield Round("Tokenize", steps=[*censuses, *sizes], is_arithmetic=True)
        self.censuses = {corpus: self.lab.result(step) for corpus, step in zip(corpora, censuses, strict=True)}
        for name in self.censuses[corpora[0]].with_none_held_out:
            raise LadderError(
                f"sources.{name}: none of its documents is held out to score it on. Raise its `validation_share`, give "
                "it a `validation_path`, or list other sources under `validation`."
            )
        self.check_limits({corpus: census.available(corpus) for corpus, census in self.censuses.items()})

    def _has_swept_without_its_caches(self) -> bool:
        """Caches that were deleted to save disk are not made again only to be counted."""
        lab, ladder = self.lab, self.ladder
        if ladder.search or not self.budgets or self.is_tokenized():
            return False
        runs = ((arm, run) for arm in self.arms for run in grid_runs(arm, self.budgets, ladder.sweep))
        trials = (lab.trial(run, arm.scoring) for arm, run in runs)
        return all(lab.is_finished(trial.training if trial.scored_itself else trial.scores) for trial in trials)

    def _judging(self) -> Rounds[None]:
        metric = self.ladder.metric
        swept = [[each.record(metric) for each in study.sweep] or study.records for study in self.studies]
        if len(self.studies) < 2 or not all(swept):
            return
        fitted = [(study.analysis, own) for study, own in zip(self.studies, swept, strict=True) if study.analysis]
        contest = Contest(
            tuple(record for own in swept for record in own),
            tuple(record for _, own in fitted for record in own),
            self.arms[0].name,
            tuple(sorted({budget.flops for analysis, _ in fitted for budget in analysis.budgets})),
            tuple(sorted({aim.target.flops or aim.model.flops for aim in self.studies[0].aims})),
        )
        self.verdicts = yield from self.lab.deciding("Compare", "verdicts", judge, contest)

    def _searcher(self) -> Searcher | None:
        if not (search := self.ladder.search):
            return None
        arm = self.makers.given()
        flops = search.flops or min(self.budgets, default=float(f"{self.targets.largest_flops(arm) / 100:.1g}"))
        searcher = Searcher(arm, search, flops, self.longest_tokens(arm))
        searcher.check()
        return searcher

    def _vocab_size(self, corpus: Corpus) -> int:
        if not corpus.settings.vocab_size and not corpus.settings.own_size and self.lab.is_finished(corpus.size_step()):
            return self.lab.result(corpus.size_step())
        return corpus.vocab_size
