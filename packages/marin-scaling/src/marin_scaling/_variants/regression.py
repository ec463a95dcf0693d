"""A regression on paired differences whose noise is measured, and may be shared between pairs.

Runs of one seed share noise: those of one size start from the same weights, those of one budget end on the same rows,
and all of them read the rows in one order. Each way of dividing the noise among these is weighted by its likelihood.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from marin_scaling._arrays import Floats, codes
from marin_scaling._variants.pairs import Pair

# Variances over that of a pair's own noise, each with its prior probability.
_OF_SEED_AND_SIZE = {0.0: 0.3, 1.0: 0.35, 6.0: 0.25, 40.0: 0.1}
_OF_SEED_AND_BUDGET = {0.0: 0.6, 1.0: 0.3, 10.0: 0.1}
_OF_SIZE = {0.0: 0.8, 2.0: 0.2}
# The std of the noise that all of a seed's pairs share, over that of the rest, with its prior probability.
_OF_SEED = {0.01: 0.1, 0.5: 0.15, 1.0: 0.25, 2.0: 0.25, 4.0: 0.15, 8.0: 0.06, 16.0: 0.03, 50.0: 0.01}
# One seed cannot measure that noise, so it is taken to be a little larger than the rest.
_OF_ONLY_SEED = 1.05
# In log loss, the largest std of all that one seed's pairs share: over twice what parts two seeds of a tiny model.
# A large effect differs from size to size, and without a limit that scatter would count as noise and hide the effect.
_MOST_SHARED = 0.033
# In log loss: tables are rounded to about this.
LEAST_STD = 2e-4


class Limit(NamedTuple):
    """The coefficients' covariance from the pairs' own scatter, and the most that shared noise can move them."""

    own: Floats
    shared: Floats


@dataclass(frozen=True)
class Regression:
    """A mixture of Student distributions over the coefficients. `noise` is the std of one pair."""

    weight: Floats
    mean: Floats
    covariance: Floats
    freedom: int
    noise: float
    limit: Limit | None

    def estimate(self, contrast: Sequence[float], level: float) -> tuple[float, float]:
        """A sum of the first coefficients, and the half-width of an interval that misses with probability `level`."""
        from scipy.special import ndtri, stdtr, stdtrit

        used = len(contrast)
        means = self.mean[:, :used] @ contrast
        centre = float(self.weight @ means)
        if self.freedom < 1:
            return centre, math.inf
        scales = np.sqrt(self.covariance[:, :used, :used] @ contrast @ contrast)
        reaches = (self.weight @ scales) * np.geomspace(0.3, 1e5, 48)[:, None]
        tails = sum(stdtr(self.freedom, (side * (means - centre) - reaches) / scales) for side in (1, -1))
        rarity = -np.log(tails @ self.weight + 1e-300)
        reach = math.exp(np.interp(-math.log(level), rarity, np.log(reaches[:, 0])))
        if self.limit and contrast[0]:
            own = stdtrit(self.freedom, level / 2) * math.sqrt(self.limit.own[:used, :used] @ contrast @ contrast)
            reach = min(reach, math.hypot(own, ndtri(level / 2) * (self.limit.shared[:used] @ contrast)))
        return centre, reach


def regress(pairs: Sequence[Pair], design: Floats, gains: Floats) -> Regression:
    """Priors are flat in the coefficients and in log noise. A seed's noise is a shrunk addition to the first one."""
    has_seeds = len({pair.baseline.seed for pair in pairs}) > 1
    of_seed = _OF_SEED if has_seeds else {_OF_ONLY_SEED: 1.0}
    seeds = codes(pair.baseline.seed for pair in pairs)
    seed_columns = (seeds[:, None] == np.arange(seeds.max() + 1)) * design[:, :1] / design[:, 0].mean()
    columns = np.column_stack([design, seed_columns, gains])
    fixed, freedom = design.shape[1], len(pairs) - design.shape[1]

    grams, log_prior = [], []
    for correlation, probability in _correlations(pairs):
        root = np.linalg.cholesky(correlation)
        whitened = np.linalg.solve(root, columns)
        grams.append(whitened.T @ whitened)
        log_prior.append(math.log(probability) - np.log(root.diagonal()).sum())

    # The arrays below are [correlation, a seed's noise, ...].
    gram, seed_std = np.array(grams)[:, None], np.array(list(of_seed))
    shrinkage = np.diag(np.arange(columns.shape[1] - 1) >= fixed) / seed_std[:, None, None] ** 2
    precision = gram[..., :-1, :-1] + shrinkage
    inverse = np.linalg.inv(precision)
    mean = (inverse @ gram[..., :-1, -1:])[..., 0]
    squares = np.maximum(gram[..., -1, -1] - (mean * gram[..., :-1, -1]).sum(-1), 0)
    variance = squares / max(freedom, 1) + LEAST_STD**2

    log_weight = np.array(log_prior)[:, None] + np.log(list(of_seed.values())) - (seeds.max() + 1) * np.log(seed_std)
    log_weight -= (np.linalg.slogdet(precision)[1] + freedom * np.log(variance)) / 2
    weight = np.exp(log_weight - log_weight.max())
    kept = weight > 1e-4
    weight = weight[kept] / weight[kept].sum()
    covariance = (inverse[..., :fixed, :fixed] * variance[..., None, None])[kept]
    noise = float(weight @ np.sqrt(variance[kept]))
    limit = None if has_seeds or freedom < 1 else _limit(design, gains)
    return Regression(weight, mean[kept][:, :fixed], covariance, freedom, noise, limit)


def _limit(design: Floats, gains: Floats) -> Limit:
    inverse = np.linalg.pinv(design)
    variance = np.sum((gains - design @ inverse @ gains) ** 2) / (design.shape[0] - design.shape[1])
    return Limit(variance * inverse @ inverse.T, _MOST_SHARED * inverse.sum(axis=1))


def _correlations(pairs: Sequence[Pair]) -> Iterable[tuple[Floats, float]]:
    """Each possible correlation of the pairs, with its prior probability."""
    seed = _same(pair.baseline.seed for pair in pairs)
    budget = _same(pair.flops for pair in pairs)
    size = (_same(pair.baseline.params for pair in pairs) + _same(pair.variant.params for pair in pairs)) / 2
    parts = np.array([np.eye(len(pairs)), seed * size, seed * budget, size])
    for choice in itertools.product(_OF_SEED_AND_SIZE.items(), _OF_SEED_AND_BUDGET.items(), _OF_SIZE.items()):
        variances, probabilities = zip((1.0, 1.0), *choice, strict=True)
        yield np.tensordot(np.array(variances) / sum(variances), parts, 1), math.prod(probabilities)


def _same(values: Iterable[Hashable]) -> Floats:
    groups = codes(values)
    return np.asarray(groups[:, None] == groups, dtype=np.float64)
