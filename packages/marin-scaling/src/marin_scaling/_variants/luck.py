"""A regression on paired differences whose noise is measured, and may be shared between pairs.

Runs of one seed share luck: those of one size start from the same weights, those of one budget end on the same rows,
and all of them may read the same rows. Each way of dividing the noise among these is weighted by its likelihood.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats, codes
from marin_scaling._variants.pairs import Pair

# Variances over that of a pair's own noise, each with its prior probability.
_OF_SEED_AND_SIZE = {0.0: 0.3, 1.0: 0.35, 6.0: 0.25, 40.0: 0.1}
_OF_SEED_AND_BUDGET = {0.0: 0.6, 1.0: 0.3, 10.0: 0.1}
_OF_SIZE = {0.0: 0.8, 2.0: 0.2}
# The deviation of luck that all of a seed's pairs share, over that of the rest. Several seeds measure it. One cannot,
# and it is then assumed to have half the variance of the rest. More would leave one seed unable to decide much.
_OF_SEED = {0.01: 0.1, 0.5: 0.15, 1.0: 0.25, 2.0: 0.25, 4.0: 0.15, 8.0: 0.06, 16.0: 0.03, 50.0: 0.01}
_OF_ONLY_SEED = 0.7
# In log loss, about the most luck that one seed's pairs are assumed to share: all that parts two seeds of a tiny model.
# A large effect differs from size to size, and that scatter would otherwise count as luck which hides the effect.
_MOST_SHARED, _MOST_SHARED_SPREAD = 0.015, 0.4
# In log loss: tables are rounded to about this.
_LEAST_NOISE = 2e-4


@dataclass(frozen=True)
class Posterior:
    """A mixture of Student distributions over the coefficients. `noise` is the deviation of one pair."""

    weight: Floats
    mean: Floats
    covariance: Floats
    freedom: int
    noise: float

    def estimate(self, contrast: Sequence[float]) -> tuple[float, float]:
        """A sum of the first coefficients, and the half-width of its 95% interval."""
        from scipy.special import stdtr

        used = len(contrast)
        means = self.mean[:, :used] @ contrast
        centre = float(self.weight @ means)
        if self.freedom < 1:
            return centre, math.inf
        scales = np.sqrt(self.covariance[:, :used, :used] @ contrast @ contrast)
        reaches = (self.weight @ scales) * np.geomspace(0.3, 100, 24)[:, None]
        tails = sum(stdtr(self.freedom, (side * (means - centre) - reaches) / scales) for side in (1, -1))
        rarity = -np.log(tails @ self.weight + 1e-300)
        return centre, math.exp(np.interp(-math.log(0.05), rarity, np.log(reaches[:, 0])))


def regress(pairs: Sequence[Pair], design: Floats, gains: Floats) -> Posterior:
    if len({pair.baseline.seed for pair in pairs}) > 1:
        return _regress(pairs, design, gains, _OF_SEED)
    posterior = _regress(pairs, design, gains, {_OF_ONLY_SEED: 1.0})
    if _OF_ONLY_SEED * posterior.noise <= _MOST_SHARED:
        return posterior
    return _regress(pairs, design, gains, {_MOST_SHARED / posterior.noise: 1.0}, _MOST_SHARED)


def _regress(
    pairs: Sequence[Pair], design: Floats, gains: Floats, of_seed: dict[float, float], most_shared: float = math.inf
) -> Posterior:
    """Priors are flat in the coefficients and in log noise. A seed's luck is a shrunk addition to the first of them."""
    seeds = codes(pair.baseline.seed for pair in pairs)
    seed_columns = (seeds[:, None] == np.arange(seeds.max() + 1)) * design[:, :1] / design[:, 0].mean()
    columns = np.column_stack([design, seed_columns, gains])
    fixed, freedom = design.shape[1], len(pairs) - design.shape[1]

    grams, log_prior, shared = [], [], []
    for correlation, probability, own_share in _correlations(pairs):
        shared.append(1 - own_share)
        root = np.linalg.cholesky(correlation)
        whitened = np.linalg.solve(root, columns)
        grams.append(whitened.T @ whitened)
        log_prior.append(math.log(probability) - np.log(root.diagonal()).sum())

    # The arrays below are [correlation, a seed's luck, ...].
    gram, luck = np.array(grams)[:, None], np.array(list(of_seed))
    shrinkage = np.diag(np.arange(columns.shape[1] - 1) >= fixed) / luck[:, None, None] ** 2
    precision = gram[..., :-1, :-1] + shrinkage
    inverse = np.linalg.inv(precision)
    mean = (inverse @ gram[..., :-1, -1:])[..., 0]
    squares = np.maximum(gram[..., -1, -1] - (mean * gram[..., :-1, -1]).sum(-1), 0)
    variance = squares / max(freedom, 1) + _LEAST_NOISE**2

    log_weight = np.array(log_prior)[:, None] + np.log(list(of_seed.values())) - (seeds.max() + 1) * np.log(luck)
    log_weight -= (np.linalg.slogdet(precision)[1] + freedom * np.log(variance)) / 2
    excess = np.maximum(np.sqrt(np.array(shared)[:, None] * variance) / most_shared, 1)
    log_weight -= (np.log(excess) / _MOST_SHARED_SPREAD) ** 2 / 2
    weight = np.exp(log_weight - log_weight.max())
    kept = weight > 1e-4
    weight = weight[kept] / weight[kept].sum()
    covariance = (inverse[..., :fixed, :fixed] * variance[..., None, None])[kept]
    return Posterior(weight, mean[kept][:, :fixed], covariance, freedom, float(weight @ np.sqrt(variance[kept])))


def _correlations(pairs: Sequence[Pair]) -> Iterable[tuple[Floats, float, float]]:
    """Each with its prior probability, and the share of the variance that is a pair's own."""
    seed = _same(pair.baseline.seed for pair in pairs)
    budget = _same(pair.flops for pair in pairs)
    size = (_same(pair.baseline.params for pair in pairs) + _same(pair.variant.params for pair in pairs)) / 2
    parts = np.array([np.eye(len(pairs)), seed * size, seed * budget, size])
    for choice in itertools.product(_OF_SEED_AND_SIZE.items(), _OF_SEED_AND_BUDGET.items(), _OF_SIZE.items()):
        variances, probabilities = zip((1.0, 1.0), *choice, strict=True)
        yield np.tensordot(np.array(variances) / sum(variances), parts, 1), math.prod(probabilities), 1 / sum(variances)


def _same(values: Iterable[Hashable]) -> Floats:
    groups = codes(values)
    return np.asarray(groups[:, None] == groups, dtype=np.float64)
