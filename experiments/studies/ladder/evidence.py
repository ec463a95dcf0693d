"""The runs beside the sweep that a forecast needs: long ones for an over-trained target, and some that repeat text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from marin_scaling import CandidateConfig, ChosenModel, IsoFlopRecord, ScalingFit, long_runs

from experiments.runs import Arm, Lab, Measured, Rounds, Run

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


@dataclass(frozen=True)
class LongRunChoice:
    finished: tuple[IsoFlopRecord, ...]
    options: tuple[IsoFlopRecord, ...]
    models: tuple[ChosenModel, ...]


def measure_long_runs(
    lab: Lab, arm: Arm, sweep: Sequence[Measured], law: ScalingFit, targets: Sequence[CandidateConfig]
) -> Rounds[list[Measured]]:
    widths = sorted({each.run.width for each in sweep})
    sizes = [arm.recipe.sized(width, tokens) for width in widths for tokens in _long_lengths(arm, law, width)]
    options = (IsoFlopRecord(s.tokens, math.nan, s.flops, s.params, arm.name, name=str(i)) for i, s in enumerate(sizes))
    choice = LongRunChoice(
        tuple(each.record(arm.scoring.metric) for each in sweep),
        tuple(options),
        tuple(ChosenModel(target.params, target.tokens, flops=target.flops) for target in targets),
    )
    chosen = yield from lab.deciding("Choose long runs", f"long-runs/{arm.name}", choose_long_runs, choice)
    runs = [arm.run(sizes[index], "long", seed=sweep[0].run.seed) for index in chosen]
    return (yield from lab.measuring("Long runs of small models", runs, arm.scoring))


def choose_long_runs(choice: LongRunChoice) -> list[int]:
    return [int(option.name or 0) for option in long_runs(choice.finished, choice.options, choice.models)]


def repeating_runs(finished: Sequence[Measured], supply: Supply, target: CandidateConfig) -> list[Run]:
    """Finished runs again, with each source cut down so that it repeats about as often as in the target.

    Each has a twin on fresh text. They are those most like the target in tokens for each parameter, since a model that
    is large for its text learns it by heart.
    """
    runs = [each.run for each in finished if not each.result.divergence and each.run.seed == finished[0].run.seed]
    allowance = max(_REPEATS_SHARE * target.flops, 1.1 * min(run.flops for run in runs))

    def unlikeness(run: Run) -> float:
        ratio = (run.tokens / run.params) / (target.tokens / target.params)
        return abs(math.log(ratio)) + 0.2 * math.log(allowance / run.flops)

    twins = sorted((run for run in runs if run.flops <= allowance), key=unlikeness)[:2]
    overall = target.tokens / supply.unique_tokens(target.tokens)
    intensities = (0.5, 1) if overall >= 8 else (1, max(2, 4 / overall))
    return [_cut_down(run, supply, target.tokens * intensity) for run in twins for intensity in intensities]


def _cut_down(run: Run, supply: Supply, like_tokens: float) -> Run:
    repeated = [name for name, epochs in supply.epochs(like_tokens).items() if epochs > 1]
    shrink = min(1, run.tokens / like_tokens)
    cut = {name: max(run.seq_len, round(supply.available[name] * shrink)) for name in repeated}
    return replace(run, data=replace(run.data, unique_tokens=cut), role="repeats", budget=None)


def _long_lengths(arm: Arm, law: ScalingFit, width: int) -> list[float]:
    """Powers of two, so that a law which moves a little offers the same runs."""
    per_token = arm.recipe.rules.shape(width).flops_per_token(arm.recipe.seq_len)
    alpha = min(max(law.alpha, 0.1), 0.9)
    optimal = math.log2(law.A * per_token**alpha) / (1 - alpha)
    return [
        2.0**n for n in range(math.ceil(optimal + math.log2(_SHORTEST)), math.floor(optimal + math.log2(_LONGEST)) + 1)
    ]
