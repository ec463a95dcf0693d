"""A recipe turns a width and a budget into a run: its depth, its batch and its optimizer's settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, partial
from typing import Any

from marin_scaling import CandidateConfig, CompletedAdamH, ModelShape, ScalingFit

from experiments.errors import trainer_errors
from experiments.runs.mixture import Mixture
from experiments.runs.parts import CountedShape, Part, make_model, make_optimizer, make_schedule, model_class
from experiments.runs.run import Run
from experiments.runs.saved_model import SavedModel
from experiments.runs.train_settings import Numerics, dimensions, model_config, own_code


@dataclass(frozen=True)
class Multiples:
    """Factors for the rates and the batch size that the recipe would give a run."""

    learning_rate: float = 1.0
    adam_lr: float = 1.0
    batch: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Recounted(CompletedAdamH):
    """The same rules for another model, so that a budget buys that model's own FLOPs."""

    seq_len: int
    make: Callable[[ModelShape], Any] = field(metadata={"fingerprint": "never"})
    model: tuple[Any, ...]
    """The class's name, fields and code digest, which stand for `make` in a fingerprint."""

    def shape(self, hidden_dim: int) -> ModelShape:
        model = self.make(shape := super().shape(hidden_dim))
        counts = {"counted_params": model.active_parameter_count, "counted_flops": model.flops_per_token(self.seq_len)}
        return CountedShape(**dimensions(shape), **counts)


@dataclass(frozen=True)
class Recipe:
    heuristic: CompletedAdamH
    seq_len: int
    numerics: Numerics
    expected: ScalingFit
    """Where the optimum is likely to lie. It centres the sweep, and no forecast uses it."""
    model: Part | None = None
    optimizer: Part | None = None
    schedule: Part | None = None
    tuned: Callable[[CandidateConfig], Multiples] | None = None
    base: Run | SavedModel | None = None
    """The model that every run starts from. `heuristic` then has its width alone."""
    rope_theta: float | None = None
    """In place of the base's."""

    @cached_property
    def rules(self) -> CompletedAdamH:
        """`heuristic`, with the parameters and FLOPs of this recipe's model."""
        settings = {each.name: getattr(self.heuristic, each.name) for each in fields(self.heuristic)}
        if base := self.base:
            return Recounted(**settings, seq_len=self.seq_len, make=lambda _: config_of(base), model=())
        if self.model is None:
            return self.heuristic
        make = partial(make_model, self.model, rope_theta=self.numerics.rope_theta)
        kind = model_class(self.model)
        model = kind.__name__, dict(sorted(self.model.settings.items())), *own_code([kind])
        return Recounted(**settings, seq_len=self.seq_len, make=make, model=model)

    def candidates(self, budget: float) -> list[CandidateConfig]:
        return self.rules.candidates(budget, self.seq_len)

    def likeliest(self, budget: float, count: int | None) -> list[CandidateConfig]:
        """The `count` candidates nearest to the expected optimum, by rising width."""
        tokens = self.expected.optimal_tokens(budget)
        candidates = self.candidates(budget)
        nearest = sorted(candidates, key=lambda candidate: abs(math.log(candidate.tokens / tokens)))[:count]
        return [candidate for candidate in candidates if candidate in nearest]

    def sized(self, width: int, tokens: float, batch_size: int | None = None) -> CandidateConfig:
        """A model of a chosen size, however far that is from the optimum."""
        flops = tokens * self.rules.shape(width).flops_per_token(self.seq_len)
        return self.rules.candidate(width, flops, self.seq_len, batch_size)

    @property
    def optimizer_name(self) -> str:
        return (self.optimizer and self.optimizer.name) or "adamh"

    @property
    def widths(self) -> list[int]:
        rules = self.heuristic
        return list(rules.widths or range(rules.min_width, rules.max_width + 1, rules.width_step))

    def run(self, data: Mixture, candidate: CandidateConfig, multiples: Multiples | None = None, **options: Any) -> Run:
        """`multiples` replace the tuned ones. The options are `Run`'s."""
        multiples = multiples or self.multiples(candidate)
        shape = candidate.model_config
        if multiples.batch != 1:
            batch_size = min(
                max(round(candidate.batch_size * multiples.batch), self.rules.min_batch), self.rules.max_batch
            )
            if batch_size != candidate.batch_size:
                candidate = self.rules.candidate(shape.hidden_dim, candidate.flops, self.seq_len, batch_size)
        rates = candidate.optimizer_config
        optimizer: Any = rates
        if self.optimizer or self.schedule:
            schedule = make_schedule(self.schedule or Part(), rates)
            optimizer = make_optimizer(self.optimizer or Part(), rates, shape.hidden_dim, schedule)
            options["z_loss"] = rates.z_loss
        for name in "learning_rate", "adam_lr":
            if getattr(multiples, name) != 1 and hasattr(optimizer, name):
                optimizer = replace(optimizer, **{name: getattr(optimizer, name) * getattr(multiples, name)})
        model = make_model(self.model, shape, self.numerics.rope_theta) if self.model else shape
        return Run(
            data,
            None if self.base else model,
            optimizer,
            candidate.tokens,
            batch_size=candidate.batch_size,
            seq_len=self.seq_len,
            numerics=self.numerics,
            init=self.base,
            rope_theta=self.rope_theta,
            **options,
        )

    def multiples(self, candidate: CandidateConfig) -> Multiples:
        return self.tuned(candidate) if self.tuned else Multiples()

    def check(self) -> None:
        """Raises if a class that the recipe names cannot be trained, and says why."""
        if not (self.model or self.optimizer or self.schedule):
            return
        from marin_train import check_optimizer, check_schedule

        shape, rates = self.heuristic.shape(self.widths[0]), self.heuristic.optimizer(1, 1e6)
        if self.model:
            with trainer_errors("model: "):
                _check_model(make_model(self.model, shape, self.numerics.rope_theta))
        with trainer_errors("schedule: "):
            check_schedule(schedule := make_schedule(self.schedule or Part(), rates))
        with trainer_errors("optimizer: "):
            check_optimizer(make_optimizer(self.optimizer or Part(), rates, shape.hidden_dim, schedule))


def config_of(base: Run | SavedModel) -> Any:
    return model_config(base.model, base.numerics.rope_theta) if isinstance(base, Run) else base.model


@cache
def _check_model(model: Any) -> None:
    """Once for all the variants that share the model, since the check runs it."""
    from marin_train import check_model

    check_model(model)
