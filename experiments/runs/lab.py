"""Where runs are trained and scored: a store, and the hardware that fills it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, Literal, TypeVar

from marin_steps import ArtifactStep, Entry, Resources, StepError, StepRunner

from experiments.errors import LadderError
from experiments.runs.export import export_run
from experiments.runs.hardware import Hardware
from experiments.runs.results import RunResult
from experiments.runs.rounds import Round, Rounds
from experiments.runs.run import Run
from experiments.runs.scoring import Scoring
from experiments.runs.scoring_steps import scores_step, stored_scores_step, task_steps
from experiments.runs.staleness import stale_notes
from experiments.runs.steps import same_training, training_step
from experiments.runs.trial import Measured, Trial
from experiments.runs.trunks import Stretch, stretches
from experiments.runs.watching import Tracking

T = TypeVar("T")
OnStale = Literal["warn", "error", "rebuild", "accept"]


class Lab:
    """`store` is a folder or a URL: by default $MARIN_PREFIX, else ./marin-store. Workers start when a step must run.

    `owner` names the script or file that uses the store, so that collecting another's garbage spares its steps.
    """

    def __init__(
        self,
        store: str | None = None,
        hardware: Hardware | None = None,
        *,
        stale: OnStale = "warn",
        tracking: Tracking | None = None,
        owner: str | None = None,
        backend: Any = None,
    ) -> None:
        self.hardware = hardware or Hardware()
        self.backend = backend or self.hardware.backend()
        # The runner would warn in every round. `say_stale` does it once.
        self.runner = StepRunner(store, self.backend, "serve" if stale == "warn" else stale, owner=owner)
        self.tracking = tracking and tracking.within(self.runner.prefix)
        self.trained: set[str] = set()
        """The fingerprints of the runs that took a training step."""
        self.stale: dict[str, Entry] = {}
        self._built: set[str] = set()
        self._served: set[str] = set()
        self._said: set[str] = set()
        self._trunks: dict[str, str] = {}
        self._worked_out: dict[str, Any] = {}

    @property
    def built(self) -> int:
        return len(self._built)

    @property
    def cached(self) -> int:
        """A step that one round built and a later round reused does not count."""
        return len(self._served - self._built)

    def measure(self, runs: Iterable[Run], scoring: Scoring) -> list[Measured]:
        """Trains and scores whatever the store lacks."""
        return self.follow(self.measuring("Training", runs, scoring))

    def export(self, trial: Trial, folder: str) -> None:
        """Writes a run's model and tokenizer for transformers. It is trained first, if the store lacks its weights."""
        with self.working():
            self._run([trial.training])
        if divergence := self.result(trial.training).divergence:
            raise LadderError(f"{trial.run.name} left no model to export. {divergence}")
        export_run(trial.run, trial.training.path(self.runner.prefix), folder)

    def trial(self, run: Run, scoring: Scoring) -> Trial:
        """The run's steps. A run that the store has under other validation is only scored again."""
        resources = self.resources(run)
        named = training_step(run, resources, scoring, trunks=self._trunks, tracking=self.tracking)
        training = self.runner.equivalent(named, same_training) if run.is_delphis else named
        if scored_itself := run.is_delphis and training == named and not scoring.max_bytes:
            scores = stored_scores_step(run, training, training.path(self.runner.prefix))
        else:
            scores = scores_step(run, training, scoring, resources)
        return Trial(run, training, scores, task_steps(run, training, scoring, resources), scored_itself)

    def resources(self, run: Run) -> Resources:
        return run.resources or self.hardware.resources(run)

    def measuring(self, title: str, runs: Iterable[Run], scoring: Scoring) -> Rounds[list[Measured]]:
        """`measure`, as one round of a study."""
        if trials := [self.trial(run, scoring) for run in runs]:
            yield Round(title, trials)
        return [self._read(trial) for trial in trials]

    def deciding(self, title: str, name: str, decide: Callable[[Any], T], config: Any) -> Rounds[T]:
        """`decide(config)`, as one round. It is stored, so that no later change to a fit chooses other runs unasked."""
        step = ArtifactStep(name, "1", decide, lambda ctx: config)
        yield Round(title, steps=[step], is_arithmetic=True)
        return self.result(step)

    def follow(self, rounds: Rounds[T]) -> T:
        """Builds each round of a study, and gives what the study returns."""
        with self.working():
            while True:
                try:
                    round_ = next(rounds)
                except StopIteration as end:
                    result: T = end.value
                    return result
                self.build(round_)

    @contextmanager
    def working(self) -> Iterator[None]:
        # Ray reports a lost node on standard output, which is for results alone.
        with redirect_stdout(sys.stderr), self.backend:
            yield
        self.say_stale()

    def build(self, round_: Round) -> None:
        """Call it inside `working`."""
        runs = {trial.training: trial.run for trial in round_.trials}
        cost = f": {len(runs)} run{'s' * (len(runs) > 1)}, {sum(run.flops for run in runs.values()):.2g} FLOPs"
        self.say(round_.title + cost * bool(runs))
        self._grow_trunks(self.stretches(self.untrained(round_.trials)))
        built = self._run(round_.wanted)
        self.trained |= {s.fingerprint() for s in runs if s.fingerprint() in built and self.result(s).took_a_step}

    def stretches(self, trials: Iterable[Trial]) -> list[Stretch]:
        """Their runs in pieces, with the trunks that they share."""

        def trunk_of(run: Run, until: int) -> ArtifactStep[RunResult]:
            return training_step(run, self.resources(run), until=until, trunks=self._trunks)

        return stretches(trials, trunk_of)

    def untrained(self, trials: Iterable[Trial]) -> list[Trial]:
        return [trial for trial in trials if not self.is_finished(trial.training)]

    def result(self, step: ArtifactStep[T]) -> T:
        worked_out: T | None = self._worked_out.get(step.fingerprint())
        return self.runner.result(step) if worked_out is None else worked_out

    def assume(self, step: ArtifactStep[T], result: T) -> None:
        """For a plan, which writes nothing: `result` gives this from now on."""
        self._worked_out[step.fingerprint()] = result

    def is_finished(self, step: ArtifactStep[Any]) -> bool:
        try:
            self.runner.result(step)
        except StepError:
            return False
        return True

    def say_stale(self) -> None:
        news = [entry for fingerprint, entry in self.stale.items() if fingerprint not in self._said]
        self._said.update(self.stale)
        for note in stale_notes(news):
            self.say(f"Warning: {note}")

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def _grow_trunks(self, planned: Sequence[Stretch]) -> None:
        """All the trunks of one depth grow side by side."""
        for depth in sorted({stretch.depth for stretch in planned if stretch.trunk}):
            branches = [
                (stretch.step, stretch.trunk) for stretch in planned if stretch.trunk and stretch.depth == depth
            ]
            self._run([trunk for _, trunk in branches])
            for step, trunk in branches:
                # A branch's record does not name its trunk, so a doubtful one must not reach it.
                if trunk.fingerprint() not in self.stale and not self.result(trunk).divergence:
                    self._trunks[step.fingerprint()] = trunk.path(self.runner.prefix)

    def _run(self, steps: Iterable[ArtifactStep[Any]]) -> set[str]:
        summary = self.runner.run([step.lower() for step in steps])
        built = {entry.fingerprint for entry in summary.built}
        self._built |= built
        self._served |= {entry.fingerprint for entry in summary.cached}
        self.stale |= {entry.fingerprint: entry for entry in summary.stale}
        return built

    def _read(self, trial: Trial) -> Measured:
        tasks = {name: score for name, step in trial.tasks.items() if (score := self.result(step).score)}
        folder = trial.training.path(self.runner.prefix)
        return Measured(trial, folder, self.result(trial.training), self.result(trial.scores), tasks)
