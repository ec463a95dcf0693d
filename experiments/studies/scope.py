"""What a ladder is to train, as far as that is known before any result: the sweep's first runs, and the targets."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from marin_scaling import CandidateConfig, ScalingError, ScalingWarning, predict_optimal_config

from experiments.errors import LadderError
from experiments.runs import Hardware, Run, Variant
from experiments.studies.settings import TARGET_KINDS, Sweep, Target
from experiments.wording import counted

# How far `params` may lie beyond the recipe's smallest or largest model.
_PARAMS_TOLERANCE = 1.25


@dataclass(frozen=True)
class Scope:
    budgets: Sequence[float]
    """Empty where there is no sweep, or a table of finished runs replaces it."""
    sweep: Sweep
    targets: Sequence[Target]
    seeds: Sequence[int]
    hardware: Hardware
    variant_count: int = 1
    has_variant_tables: bool = False
    trains_targets: bool = True
    """False under `--until`."""

    @property
    def has_a_forecast(self) -> bool:
        return bool(self.budgets or self.sweep.table)

    def sweep_runs(self, variant: Variant, budget: float, size: CandidateConfig) -> list[Run]:
        return [variant.run(size, "sweep", budget=budget, seed=seed) for seed in self.sweep.all_seeds]

    def grid_runs(self, variant: Variant) -> list[Run]:
        """The runs that a grid starts with."""
        return [
            run
            for budget in self.budgets
            for size in variant.recipe.likeliest(budget, self.sweep.sizes)
            for run in self.sweep_runs(variant, budget, size)
        ]

    def target_runs(self, variant: Variant, target: Target, size: CandidateConfig) -> list[Run]:
        multiples = variant.recipe.multiples(size)
        multiples = replace(multiples, batch=1) if target.batch_size else multiples
        run = variant.run(size, "target", multiples, budget=target.budget)
        side_by_side = self.variant_count * sum(len(each.seeds or self.seeds) for each in self.targets)
        resources = self._hardware(target).resources(run, side_by_side)
        return [replace(run, seed=seed, resources=resources) for seed in target.seeds or self.seeds]

    def expected_target_runs(self, variant: Variant) -> list[Run]:
        sizes = [(target, expected_size(variant, target)) for target in self.targets]
        return [run for target, size in sizes for run in self.target_runs(variant, target, size)]

    def largest_target_flops(self, variant: Variant) -> float:
        return max((expected_size(variant, target).flops for target in self.targets), default=0)

    def longest_tokens(self, variant: Variant) -> float:
        """Of the targets, or else of each budget's likeliest model."""
        sizes = [expected_size(variant, target) for target in self.targets]
        sizes = sizes or [size for budget in self.budgets for size in variant.recipe.likeliest(budget, 1)]
        return max((size.tokens for size in sizes), default=0)

    @contextmanager
    def naming(self, variant: str, otherwise: str = "") -> Iterator[None]:
        """Makes an error start with the variant's table, or in a file that has none, with `otherwise`."""
        try:
            yield
        except LadderError as error:
            prefix = f"variants.{variant}: " if self.has_variant_tables else otherwise
            raise LadderError(f"{prefix}{error}") from error

    def _hardware(self, target: Target) -> Hardware:
        hardware = self.hardware
        if not (target.tpu or target.gpus or target.hosts):
            return hardware
        own = {"tpu": target.tpu, "gpus": target.gpus or hardware.gpus, "hosts": target.hosts or hardware.hosts}
        return hardware.model_copy(update=own)


def expected_size(variant: Variant, target: Target) -> CandidateConfig:
    """The model of a chosen size, or the one that a budget buys under the law that the recipe expects."""
    recipe = variant.recipe
    if recipe.base:
        return _length_of_base(variant, target)
    if target.flops:
        require_sizes(variant, "targets", target.flops, least=1)
        with warnings.catch_warnings(action="ignore", category=ScalingWarning):  # The real fit gives its own.
            optimal = predict_optimal_config({"": recipe.expected}, target.flops, "", recipe.rules, recipe.seq_len)
        return recipe.rules.candidate(optimal.model_config.hidden_dim, target.flops, recipe.seq_len, target.batch_size)
    if not (target.tokens and (target.width or target.params)):
        raise LadderError(f"targets: {TARGET_KINDS}.")
    width = target.width or _nearest_width(variant, target.params or 0)
    if width % (head_dim := recipe.heuristic.head_dim):
        raise LadderError(f"targets: a width of {width} is not a multiple of the recipe's head_dim, {head_dim}.")
    try:
        return recipe.sized(width, target.tokens, target.batch_size)
    except ScalingError as error:
        raise LadderError(f"targets: {error}") from error


def _length_of_base(variant: Variant, target: Target) -> CandidateConfig:
    recipe, (width,) = variant.recipe, variant.recipe.widths
    if target.width not in (None, width):
        raise LadderError(f"targets: `init` has a width of {width}, and not {target.width}. Give `tokens` alone.")
    if target.params:
        _nearest_width(variant, target.params)  # It raises unless that is about the base's size.
    if target.flops:
        require_sizes(variant, "targets", target.flops, least=1)
        return recipe.rules.candidate(width, target.flops, recipe.seq_len, target.batch_size)
    return recipe.sized(width, target.tokens or 0, target.batch_size)


def require_sizes(variant: Variant, key: str, budget: float, least: int) -> None:
    """A budget that the recipe cannot serve must fail now, and not after the sweep."""
    recipe = variant.recipe
    if (count := len(recipe.candidates(budget))) >= least:
        return
    if recipe.base:
        shortest = recipe.rules.min_steps * variant.any_run().flops
        raise LadderError(f"{key}: the shortest run from `init` takes {shortest:.3g} FLOPs, and not {budget:g}.")
    served = [flops for half in range(10, 54) if len(recipe.candidates(flops := 10 ** (half / 2))) >= least]
    remedy = "Choose another recipe or other widths."
    if served:
        remedy = (
            f"It serves budgets from about {served[0]:.0e} to {served[-1]:.0e}. "
            "Move the budget, or choose another recipe or other widths."
        )
    raise LadderError(
        f"{key}: the recipe has {counted(count, 'model size')} for {budget:g} FLOPs with a vocabulary of "
        f"{recipe.heuristic.vocab_size:,}, and this needs {least}. {remedy}"
    )


def _nearest_width(variant: Variant, params: float) -> int:
    counts = {}
    for width in variant.recipe.widths:
        counts[width] = variant.recipe.rules.shape(width).params
        if counts[width] > params:
            break
    width = min(counts, key=lambda width: abs(math.log(counts[width] / params)))
    if not min(counts.values()) / _PARAMS_TOLERANCE <= params <= max(counts.values()) * _PARAMS_TOLERANCE:
        raise LadderError(
            f"targets: the recipe cannot reach {params:g} parameters. Its nearest model, of width {width}, has "
            f"{counts[width]:,}. Give `width` in place of `params`, or choose another recipe."
        )
    return width
