"""One arm's ladder: sweep, forecast, and then train the targets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from marin_scaling import (
    AccuracyForecast,
    CandidateConfig,
    ChosenModel,
    IsoFlopRecord,
    ScalingError,
    ScalingFit,
    can_climb,
    fit_scaling_laws,
    forecast_law,
)
from marin_steps import ArtifactStep

from experiments.errors import LadderError
from experiments.runs import Arm, Lab, Measured, Round, Rounds, Run
from experiments.studies.ladder.analysis import Analysis, SweepRow, analysis_step
from experiments.studies.ladder.climb import climb, climbing_options
from experiments.studies.ladder.evidence import Supply, measure_long_runs, repeating_runs
from experiments.studies.ladder.expectations import Expectation, Question, expect_accuracies, expect_losses
from experiments.studies.ladder.settings import Sweep, Target
from experiments.studies.ladder.sweep import grid, mostly_diverged
from experiments.studies.ladder.targets import Targets, expected_candidate

# Up to here, repeated text is about as good as new: Muennighoff et al., arXiv 2305.16264.
MOST_EPOCHS = 4


@dataclass
class Aim:
    """A target, the model that it stands for, and what is expected of that."""

    target: Target
    model: CandidateConfig
    expected: Expectation | None = None
    accuracy: AccuracyForecast | None = None
    optimal_params: float | None = None
    """What the law would choose if a model could have any size."""
    question: ChosenModel | None = None
    """What was forecast, where the law of optimal runs does not cover it."""
    measured: list[Measured] = field(default_factory=list)


@dataclass
class LadderStudy:
    """Its attributes hold what has been found so far."""

    lab: Lab
    arm: Arm
    budgets: Sequence[float]
    settings: Sweep
    targets: Targets
    sweep: list[Measured] = field(default_factory=list)
    beside: list[Measured] = field(default_factory=list)
    """Long runs, and runs that repeat their text."""
    fit: ArtifactStep[Analysis] | None = None
    analysis: Analysis | None = None
    aims: list[Aim] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_climbed: bool = False

    @property
    def records(self) -> list[IsoFlopRecord]:
        """What the forecasts rest on."""
        if self.settings.table:
            return list(self.analysis.records) if self.analysis else []
        return [each.record(self.arm.scoring.metric) for each in (*self.sweep, *self.beside)]

    @property
    def measured(self) -> list[Measured]:
        return [*self.sweep, *self.beside, *(each for aim in self.aims for each in aim.measured)]

    def sweeping(self) -> Rounds[None]:
        lab, arm, settings = self.lab, self.arm, self.settings
        if settings.strategy == "climb":
            self.has_climbed = can_climb(list(climbing_options(arm, self.budgets, settings)))
            if not self.has_climbed:
                self.notes.append("There are too few budgets for a climb to save anything, so the sweep is a grid.")
        if self.has_climbed:
            self.sweep = yield from climb(lab, arm, self.budgets, settings, self.targets.largest_flops(arm))
        else:
            self.sweep = yield from grid(lab, arm, self.budgets, settings)

    def forecasting(self, available: Mapping[str, int], is_baseline: bool) -> Rounds[None]:
        """Only the baseline must give a law. A variant without one is still compared with it, run by run."""
        targets = self.targets.each
        if not (self.sweep or self.settings.table):
            self.aims = self._sorted([Aim(t, expected_candidate(self.arm, t)) for t in targets])
            return
        if why := self._lack_of_a_law():
            if is_baseline:
                raise LadderError(why)
            self.notes.append(why + "\nIts targets that are budgets are not trained." * any(t.flops for t in targets))
            self.aims = self._sorted([Aim(t, expected_candidate(self.arm, t)) for t in targets if not t.flops])
            return
        self.fit = analysis_step(
            self.arm, self.settings.table or self._rows(), targets, self.targets.arms == 1, self.has_climbed
        )
        yield Round("Fit and forecast", steps=[self.fit], is_arithmetic=True)
        self.analysis = self.lab.result(self.fit)
        aims = [self._aim(target, self.analysis) for target in targets]

        if self.sweep and (sized := [aim.model for aim in aims if not aim.target.flops]):
            law = ScalingFit(self.analysis.alpha, self.analysis.A)
            self.beside += yield from measure_long_runs(self.lab, self.arm, self.sweep, law, sized)
        supply = Supply(self.arm.data.shares, available) if available else None
        counted = []
        for aim in aims:
            counted.append((yield from self._measuring_repeats(aim, supply)))
        for aim, counts_repeats in zip(aims, counted, strict=True):
            yield from self._expecting(aim, supply, counts_repeats)
        if aims and self.arm.scoring.tasks and self.sweep:
            question = self._question([aim.model for aim in aims], supply)
            accuracies = yield from self.lab.deciding("Forecast", self._name("tasks"), expect_accuracies, question)
            for aim, accuracy in zip(aims, accuracies, strict=True):
                aim.accuracy = accuracy
        self.aims = self._sorted(aims)
        self.notes += dict.fromkeys(note for aim in aims for note in self._doubts(aim))

    def target_runs(self, aim: Aim) -> list[Run]:
        return self.targets.runs(self.arm, aim.target, aim.model)

    def training(self) -> Rounds[None]:
        """The forecast is in the store before the runs that test it start."""
        runs = [self.target_runs(aim) for aim in self.aims]
        measured = iter(
            (yield from self.lab.measuring("Targets", [r for each in runs for r in each], self.arm.scoring))
        )
        for aim, own in zip(self.aims, runs, strict=True):
            aim.measured = [next(measured) for _ in own]

    def _lack_of_a_law(self) -> str | None:
        name = self.arm.name
        if self.settings.table:
            return None
        if mostly_diverged(self.sweep):
            count = sum(bool(each.result.divergence) for each in self.sweep)
            return (
                f"{count} of the {len(self.sweep)} runs of {name!r} diverged, so they give no law. The learning rate "
                "is probably too high. Lower `learning_rate` and `adam_lr` in `overrides`, or add [tune]."
            )
        laws = fit_scaling_laws(self.records)
        if name in laws.scaling_fits or (self.has_climbed and self._has_a_climbed_law()):
            return None
        remedy = "Raise sweep.max_flops" if self.has_climbed else "Raise sweep.extra_sizes"
        remedy += ", widen recipe.overrides.widths, or move the budgets. Finished runs are kept."
        return "\n".join([f"The runs of {name!r} give no law.", *laws.warnings[name], remedy])

    def _has_a_climbed_law(self) -> bool:
        try:
            forecast_law(self.records)
        except ScalingError:
            return False
        return True

    def _rows(self) -> list[SweepRow]:
        sweep = sorted(self.sweep, key=lambda each: (each.run.budget, each.run.params, each.run.seed))
        if all(each.trial.scored_itself for each in sweep):
            return [(each.run.budget or each.run.flops, each.trial.training) for each in sweep]
        return [replace(each.record(self.arm.scoring.metric), tasks=()) for each in sweep]

    def _aim(self, target: Target, analysis: Analysis) -> Aim:
        if not target.flops:
            return Aim(target, expected_candidate(self.arm, target))
        recipe = self.arm.recipe
        forecast, chosen = next(
            (p.forecast, p.candidate) for p in analysis.predictions if p.forecast.flops == target.flops
        )
        model = recipe.rules.candidate(chosen.model_config.hidden_dim, target.flops, recipe.seq_len, target.batch_size)
        return Aim(
            target, model, Expectation(forecast.loss, forecast.low, forecast.high), optimal_params=forecast.params
        )

    def _expecting(self, aim: Aim, supply: Supply | None, counts_repeats: bool) -> Rounds[None]:
        """Forecasts a target that the law of optimal runs does not cover: of a chosen size, or repeating its text."""
        if aim.expected and not counts_repeats:
            repeats = supply is not None and supply.most_epochs(aim.model.tokens) > 1
            aim.expected = replace(aim.expected, assumes_fresh_text=repeats)
            return
        sizes = [aim.model]
        if aim.target.flops:
            recipe, flops = self.arm.recipe, aim.target.flops
            widths = [size.model_config.hidden_dim for size in recipe.candidates(flops)]
            others = [recipe.rules.candidate(width, flops, recipe.seq_len, aim.target.batch_size) for width in widths]
            sizes += [size for size in others if 1 / 8 < size.tokens / aim.model.tokens < 4 and size != aim.model]
        question = self._question(sizes, supply)
        expected = yield from self.lab.deciding("Forecast", self._name("models"), expect_losses, question)
        best = min(range(len(sizes)), key=lambda index: expected[index].loss)
        if best and not self._limits_its_text():
            self.notes.append(
                f"With this little text, {aim.target.flops:g} FLOPs are better spent on {{ width = "
                f"{sizes[best].model_config.hidden_dim}, tokens = {sizes[best].tokens} }}, forecast at "
                f"{expected[best].loss:.4f}. Name that as a target, or set a source's `unique_tokens` to let the "
                "ladder choose."
            )
            best = 0
        aim.model, aim.question, aim.expected = sizes[best], question.models[best], expected[best]
        aim.optimal_params = None

    def _measuring_repeats(self, aim: Aim, supply: Supply | None) -> Rounds[bool]:
        if not (supply and self.sweep and supply.most_epochs(aim.model.tokens) > MOST_EPOCHS):
            return False
        fresh = [each for each in (*self.sweep, *self.beside) if each.run.role != "repeats"]
        runs = repeating_runs(fresh, supply, aim.model)
        if not self._limits_its_text() and self._are_finished(self.target_runs(aim)) and not self._are_finished(runs):
            return False  # The target has been trained, and a forecast that is made now would be none.
        measured = yield from self.lab.measuring("Small runs that repeat their text", runs, self.arm.scoring)
        self.beside += [
            each for each in measured if each.trial.training not in {m.trial.training for m in self.measured}
        ]
        return True

    def _limits_its_text(self) -> bool:
        """Without `unique_tokens` a budget buys the model of the law, so that a file keeps its runs."""
        return any(self.arm.data.corpus.sources[name].unique_tokens for name in self.arm.data.sources)

    def _are_finished(self, runs: Sequence[Run]) -> bool:
        return all(self.lab.is_finished(self.lab.trial(run, self.arm.scoring).training) for run in runs)

    def _question(self, sizes: Sequence[CandidateConfig], supply: Supply | None) -> Question:
        chance = {name: score.chance for each in self.sweep for name, score in sorted(each.tasks.items())}
        return Question(tuple(self.records), tuple(map((supply or Supply({}, {})).model, sizes)), chance)

    def _doubts(self, aim: Aim) -> Iterator[str]:
        yield from aim.expected.warnings if aim.expected else ()
        depths, depth = {each.run.model.num_layers for each in self.sweep}, aim.model.model_config.num_layers
        if len(depths) == 1 and depth not in depths:
            yield (
                f"The target of {aim.model.flops:.3g} FLOPs has {depth} layers, and every model of the sweep has "
                f"{min(depths)}. A law cannot foresee a kind of model that its sweep lacks."
            )

    def _name(self, subject: str) -> str:
        return f"forecasts-of-{subject}/{self.arm.name}"

    @staticmethod
    def _sorted(aims: list[Aim]) -> list[Aim]:
        return sorted(aims, key=lambda aim: aim.target.flops or aim.model.flops)
