"""The runs that a forecast needs beside the sweep: long ones for an over-trained target, and some that repeat text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from marin_scaling import CandidateConfig, ChosenModel, IsoFlopRecord, ScalingFit, long_runs

from experiments.runs import Lab, Measured, Rounds, Run, Variant

# Long runs are offered at these multiples of each width's optimal tokens.
_SHORTEST, _LONGEST = 1.5, 48
# Each of the runs that repeat text costs at most this share of the target.
_REPEATS_SHARE = 1 / 12


@dataclass(frozen=True)
class Supply:
    """What a mixture can give before it repeats."""

    shares: Mapping[str, float]
    available: Mapping[str, int]

    def epochs(self, tokens: float) -> dict[str, float]:
        return {name: share * tokens / self.available[name] for name, share in self.shares.items()}

    def most_epochs(self, tokens: float) -> float:
        return max(self.epochs(tokens).values(), default=0)

    def unique_tokens(self, tokens: float) -> float:
        return sum(min(share * tokens, self.available[name]) for name, share in self.shares.items())

    def model(self, size: CandidateConfig) -> ChosenModel:
        repeats = self.most_epochs(size.tokens) > 1
        return ChosenModel(size.params, size.tokens, self.unique_tokens(size.tokens) if repeats else None, size.flops)


def measure_long_runs(
    lab: Lab, variant: Variant, sweep: Sequence[Measured], law: ScalingFit, targets: Sequence[CandidateConfig]
) -> Rounds[list[Measured]]:
    widths = sorted({each.run.width for each in sweep})
    sizes = [variant.recipe.sized(width, tokens) for width in widths for tokens in _long_lengths(variant, law, width)]
    options = [
        IsoFlopRecord(size.tokens, math.nan, size.flops, size.params, variant.name, name=str(index))
        for index, size in enumerate(sizes)
    ]
    chosen = yield from lab.deciding(
        "Choose long runs",
        f"long-runs/{variant.name}",
        choose_long_runs,
        finished=tuple(each.record(variant.scoring.metric) for each in sweep),
        options=tuple(options),
        models=tuple(ChosenModel(target.params, target.tokens, flops=target.flops) for target in targets),
    )
    runs = [variant.run(sizes[index], "long", seed=sweep[0].run.seed) for index in chosen]
    return (yield from lab.measuring("Long runs of small models", runs, variant.scoring))


def choose_long_runs(
    finished: Sequence[IsoFlopRecord], options: Sequence[IsoFlopRecord], models: Sequence[ChosenModel]
) -> list[int]:
    return [int(option.name or 0) for option in long_runs(finished, options, models)]


def repeating_runs(finished: Sequence[Measured], supply: Supply, target: CandidateConfig) -> list[Run]:
    """Finished runs again, with each source cut down so that it repeats about as often as in the target.

    The finished run shows the same model on fresh text. It is chosen to match the target's tokens per parameter,
    since a model that is large for its text memorises more of it.
    """
    runs = [each.run for each in finished if not each.result.divergence and each.run.seed == finished[0].run.seed]
    allowance = max(_REPEATS_SHARE * target.flops, 1.1 * min(run.flops for run in runs))

    def distance(run: Run) -> float:
        ratio = (run.tokens / run.params) / (target.tokens / target.params)
        return abs(math.log(ratio)) + 0.2 * math.log(allowance / run.flops)

    nearest = sorted((run for run in runs if run.flops <= allowance), key=distance)[:2]
    epochs = target.tokens / supply.unique_tokens(target.tokens)
    factors = (0.5, 1) if epochs >= 8 else (1, max(2, 4 / epochs))
    return [_cut_down(run, supply, target.tokens * factor) for run in nearest for factor in factors]


def _cut_down(run: Run, supply: Supply, like_tokens: float) -> Run:
    repeated = [name for name, epochs in supply.epochs(like_tokens).items() if epochs > 1]
    shrink = min(1, run.tokens / like_tokens)
    cut = {name: max(run.seq_len, round(supply.available[name] * shrink)) for name in repeated}
    return replace(run, data=replace(run.data, unique_tokens=cut), role="repeats", budget=None)


def _long_lengths(variant: Variant, law: ScalingFit, width: int) -> list[float]:
    """Powers of two, so that a law which moves a little offers the same runs."""
    per_token = variant.recipe.rules.shape(width).flops_per_token(variant.recipe.seq_len)
    alpha = min(max(law.alpha, 0.1), 0.9)
    optimal = math.log2(law.A * per_token**alpha) / (1 - alpha)
    return [
        2.0**n for n in range(math.ceil(optimal + math.log2(_SHORTEST)), math.floor(optimal + math.log2(_LONGEST)) + 1)
    ]
