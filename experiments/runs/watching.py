"""Following a run as it trains: on the terminal, and in Weights & Biases and TensorBoard."""

import contextlib
import dataclasses
import importlib.util
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

from marin_scaling import Course, CurveForecast
from marin_steps import current_step

from experiments.runs.run_log import Points, read_log, sample_curves
from experiments.tables import Location, Table, Text

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Trackers:
    """Where one run's metrics go."""

    name: str
    fingerprint: str
    group: str
    wandb: str | None
    tensorboard: str | None


@dataclass(frozen=True)
class Watch:
    """What a target's score on the sample, which the log has under `key`, is held against."""

    key: str
    band: CurveForecast | None
    stop: bool
    checkpoints: int

    def keep_every(self, steps: int) -> int:
        return math.ceil(steps / self.checkpoints)


def departure(course: Course) -> str | None:
    """Where the run first left its band, as the end of a sentence."""
    for point in course.curve:
        if point.observed is not None and not point.low <= point.observed <= point.high:
            return (
                f"left its band at {point.share:.0%} of its length: it scored {point.observed:.4f} on the sample, "
                f"where {point.low:.4f} to {point.high:.4f} was expected."
            )
    return None


class Tracking(Table):
    wandb: Text | None = None
    """PROJECT, or ENTITY/PROJECT."""
    tensorboard: bool | Location = False
    """A folder, or true for `tensorboard` in the store."""
    group: Text = "runs"

    def within(self, store: str) -> Self:
        return self.model_copy(update={"tensorboard": f"{store}/tensorboard"}) if self.tensorboard is True else self

    def of(self, name: str, fingerprint: str) -> Trackers:
        folder = self.tensorboard if isinstance(self.tensorboard, str) else None
        return Trackers(name, fingerprint[:12], self.group, self.wandb, folder)

    def lacking(self) -> Iterator[str]:
        for key, module in ("wandb", "wandb"), ("tensorboard", "tensorboardX"):
            if getattr(self, key) and not importlib.util.find_spec(module):
                yield f"tracking.{key} needs the `{key}` extra, as in `uv run --extra {key}`. Runs go on without it."


class _Tracker(Protocol):
    def __init__(self, trackers: Trackers, settings: dict[str, Any], first_step: int) -> None: ...
    def log(self, step: int, numbers: dict[str, float]) -> None: ...
    def close(self) -> None: ...


class _WeightsAndBiases:
    def __init__(self, trackers: Trackers, settings: dict[str, Any], first_step: int) -> None:
        import wandb

        entity, _, project = str(trackers.wandb).rpartition("/")
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            group=trackers.group,
            name=trackers.name,
            id=trackers.fingerprint,
            resume="allow",
            config=settings,
            settings=wandb.Settings(console="off", init_timeout=30),
        )
        # W&B's own step may only rise, and a run that resumes takes some steps again.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self._run.log(numbers | {"step": step})

    def close(self) -> None:
        self._run.finish()


class _TensorBoard:
    def __init__(self, trackers: Trackers, settings: dict[str, Any], first_step: int) -> None:
        from tensorboardX import SummaryWriter

        group = "".join(char if char.isalnum() else "-" for char in trackers.group)[:100]
        folder = f"{trackers.tensorboard}/{group}/{trackers.name}-{trackers.fingerprint}"
        # What was logged after the checkpoint that it resumes from is hidden, so that the curve is one line.
        self._writer = SummaryWriter(folder, purge_step=first_step + 1 if first_step else None)

    def log(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class Watcher:
    """The trainer's callback. A tracker that fails is named once and dropped, and the run goes on."""

    def __init__(
        self, last_step: int, trackers: Trackers | None, config: Any, watch: Watch | None, folder: str
    ) -> None:
        self.first_step: int | None = None
        self.reason_to_stop: str | None = None
        self._last_step, self._trackers, self._config = last_step, trackers, config
        self._watch, self._folder = watch, folder
        self._points: Points = ()
        self._open: dict[str, _Tracker] = {}
        self._note = self._flag = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name, tracker in list(self._open.items()):
            with self._forgiving(name):
                tracker.close()

    def __call__(self, metrics: Metrics) -> None:
        step = metrics["step"]
        if self.first_step is None:
            self.first_step = step
            self._start(metrics)
        if "train/loss" in metrics:
            self._note = f"loss {metrics['train/loss']:.3f}"
        if self._watch and self._watch.key in metrics:
            metrics = metrics | self._judge(self._watch, step, metrics[self._watch.key])
        current_step().progress(step / self._last_step, self._note + self._flag)
        for name, tracker in list(self._open.items()):
            with self._forgiving(name):
                tracker.log(step, {k: v for k, v in metrics.items() if isinstance(v, int | float) and k != "step"})

    def _judge(self, watch: Watch, step: int, loss: float) -> Metrics:
        if not watch.band:
            return {}
        self._points += ((step / self._config.steps, loss),)
        course = watch.band.follow(self._points)
        self._flag = "" if course.on_track else ", off track"
        if finding := departure(course):
            current_step().say(f"Warning: the run {finding}")
        metrics: Metrics = {"watch/on_track": int(course.on_track)}
        if latest := next((point for point in reversed(course.curve) if point.observed), None):
            metrics |= {"watch/low": latest.low, "watch/high": latest.high}
            self.reason_to_stop = finding if watch.stop and loss > latest.high and not course.on_track else None
        return metrics | ({"watch/final": course.final.loss} if course.final else {})

    def _start(self, metrics: Metrics) -> None:
        if self._watch:
            self._points = sample_curves(read_log(self._folder), self._config.steps).get(self._watch.key, ())
        if fallback := metrics.get("run/fallback"):
            current_step().say(fallback)
        kinds: dict[str, type[_Tracker]] = {"wandb": _WeightsAndBiases, "tensorboard": _TensorBoard}
        for name, kind in kinds.items():
            if self._trackers and getattr(self._trackers, name):
                with self._forgiving(name):
                    self._open[name] = kind(self._trackers, dataclasses.asdict(self._config), metrics["step"])

    @contextlib.contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            current_step().say(f"Tracking with {name} has stopped, and training goes on: {error}")
