"""Which mixtures to run: first a spread over all that the limits allow, then rounds that close in on the best."""

import itertools
from collections.abc import Mapping

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._errors import ScalingError
from marin_scaling._mixture.limits import MixtureLimits, Region, check_known, distance, shares
from marin_scaling._mixture.loss_model import fit_loss_models
from marin_scaling._mixture.objective import Objective
from marin_scaling._mixture.runs import FEWEST_MIXTURES, MixtureRun, tabulate
from marin_scaling._mixture.table import MixtureRuns, as_mixture_runs

_DRAWS_FOR_A_DESIGN, _DRAWS_FOR_A_ROUND = 6, 256
# In nats: mixtures nearer than the first are one, and a round keeps the second between its own where it can.
_SAME, _APART = 1e-6, 0.02
_OPTIMISM = 2.0


def design_mixtures(limits: MixtureLimits, count: int, *, seed: int = 0) -> list[dict[str, float]]:
    """The given mixture, or the nearest within the limits, and then others far apart.

    A larger `count` begins with the same ones. There are fewer only if the limits allow no more.
    """
    sources = sorted(limits.given)
    region, given = limits.region(sources), shares(limits.given, sources, "The given mixture")
    chosen = [region.rounded(given), *_spread(region, given, region.rounded(given)[None], count - 1, _random(seed))]
    return [_named(limits, mixture) for mixture in chosen[: max(count, 0)]]


def next_mixtures(
    runs: MixtureRuns,
    limits: MixtureLimits,
    count: int,
    objective: Mapping[str, float] | None = None,
    *,
    seed: int = 0,
) -> list[dict[str, float]]:
    """Up to `count` new mixtures: the law's best, and those around it that could prove better."""
    sources, runs = sorted(limits.given), as_mixture_runs(runs)
    check_known([name for run in runs for name, weight in run.weights.items() if weight], sources, "source")
    runs = [MixtureRun({s: run.weights.get(s, 0) for s in sources}, run.losses, run.params, run.tokens) for run in runs]
    region, given = limits.region(sources), shares(limits.given, sources, "The given mixture")
    tried = np.array([shares(run.weights, sources, "A run") for run in runs]).reshape(-1, len(sources))
    random = _random(seed, len(runs))
    if len(np.unique(tried, axis=0)) < FEWEST_MIXTURES:
        return [_named(limits, mixture) for mixture in _spread(region, given, tried, count, random)]

    _, points, log_losses, _ = tabulate(runs)
    weighted = Objective.of(points, fit_loss_models(points, log_losses), objective, limits.max_losses)
    best = weighted.lowest(region, given, 0.0)
    # A source that the law has written off keeps a chance.
    centre = 0.95 * best + 0.05 / len(best)
    draws = [random.dirichlet(centre * len(best) * 2 ** random.uniform(1, 6)) for _ in range(_DRAWS_FOR_A_ROUND)]
    options = np.vstack([best, region.nearest(np.array(draws))])
    change, std = weighted.against_first(options)
    change += weighted.penalty(options)
    promising = options[[0, *1 + np.argsort((change - _OPTIMISM * std)[1:], kind="stable")]]
    chosen: list[Floats] = []
    for gap, option in itertools.product((_APART, _APART / 10, _SAME), promising):
        if len(chosen) < count and distance(np.vstack([tried, *chosen]), option).min() > gap:
            chosen.append(region.rounded(option))
    return [_named(limits, mixture) for mixture in chosen]


def _spread(region: Region, given: Floats, tried: Floats, count: int, random: np.random.RandomState) -> list[Floats]:
    """Each is the farthest from the earlier ones of a few draws, which are by turns lopsided and even."""
    centre = (given + 1 / len(given)) / 2
    chosen: list[Floats] = []
    for evenness in itertools.islice(itertools.cycle((2.0, 0.7, 4.0)), 20 * max(count, 0)):
        draws = region.nearest(random.dirichlet(centre * len(given) * evenness, _DRAWS_FOR_A_DESIGN))
        gaps = distance(draws[:, None], np.vstack([tried, *chosen])).min(axis=1, initial=np.inf)
        if gaps.max() > _SAME:
            chosen.append(region.rounded(draws[gaps.argmax()]))
        if len(chosen) == count:
            break
    return chosen


def _random(*seeds: int) -> np.random.RandomState:
    if min(seeds) < 0:
        raise ScalingError(f"A seed is zero or above, not {min(seeds)}.")
    # Unlike a Generator, this draws the same in every version of NumPy, so finished runs are asked for again.
    return np.random.RandomState(np.random.MT19937(list(seeds)))


def _named(limits: MixtureLimits, mixture: Floats) -> dict[str, float]:
    weights = dict(zip(sorted(limits.given), mixture.tolist(), strict=True))
    return {name: weights[name] for name in limits.given}
