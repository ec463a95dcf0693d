"""A forecast of a run's whole curve, and what it makes of the evaluations so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats

POINTS = 20
"""A curve is forecast, and a run is judged, at this many even shares of its length."""

# No run leaves its band for less than this share of its loss, however alike the finished runs were.
_TOLERANCE = 0.005


@dataclass(frozen=True)
class Interval:
    loss: float
    low: float
    high: float


@dataclass(frozen=True)
class CurvePoint:
    """What the evaluations before this share of the run led one to expect."""

    share: float
    loss: float
    low: float
    high: float
    observed: float | None = None


@dataclass(frozen=True)
class Course:
    """A run is `on_track` while its latest evaluation is in the band. `final` is None if that one is not finite."""

    on_track: bool
    final: Interval | None
    curve: tuple[CurvePoint, ...]


@dataclass(frozen=True)
class CurveForecast:
    """In logarithms: the run's result is `end`, and at each of the `shares` its loss is higher by one of the `gaps`.

    `covariance` is that of the gaps' errors. The `quantiles` turn a std into a 95% interval, and into the band.
    """

    end: Interval
    shares: tuple[float, ...]
    gaps: tuple[float, ...]
    covariance: tuple[tuple[float, ...], ...]
    quantiles: tuple[float, float]

    def follow(self, points: Iterable[tuple[float, float]] = ()) -> Course:
        """Takes (share of the run, loss) of each evaluation so far. With none, it gives the band before the run."""
        observed = self._judged(points)
        shares = [*observed, *(s for s in self.shares if _cell(s) > _cell(max(observed, default=0)))]
        gaps, covariance = self._at(shares)
        variances = np.maximum(np.diag(covariance), 0)
        between = np.sqrt(np.maximum(variances[:, None] + variances - 2 * covariance, 0))
        of_interval, of_band = self.quantiles

        # The band is kept as bounds on the result that each share's loss would imply. Each good evaluation narrows it.
        prior, prior_reach = math.log(self.end.loss), math.log(self.end.high / self.end.low) / 2
        reach = np.maximum(of_band * np.sqrt(variances + (prior_reach / of_interval) ** 2), _TOLERANCE)
        low, high, expected = prior - reach, prior + reach, prior
        curve, on_track, final = [], True, self.end
        for index, share in enumerate(shares):
            bounds = low[index], high[index]
            band = np.exp(gaps[index] + np.array([np.clip(expected, *bounds), *bounds])).tolist()
            curve.append(CurvePoint(share, band[0], band[1], band[2], observed.get(share)))
            if share not in observed:
                continue
            implied = math.log(observed[share]) - gaps[index] if observed[share] > 0 else math.nan
            own_reach = of_interval * math.sqrt(variances[index])
            on_track = bool(low[index] <= implied <= high[index])
            if on_track:
                reach = np.maximum(of_band * between[index], _TOLERANCE)
                low, high = np.maximum(low, implied - reach), np.minimum(high, implied + reach)
                trust = prior_reach**2 / (prior_reach**2 + own_reach**2) if own_reach else 1.0
                expected = prior + trust * (implied - prior)
                final = _interval(expected, own_reach * math.sqrt(trust))
            else:
                final = _interval(implied, own_reach)
        return Course(on_track, final if math.isfinite(final.loss) else None, tuple(curve))

    def _at(self, shares: list[float]) -> tuple[Floats, Floats]:
        """The gaps and their covariance at other shares."""
        known = np.array(self.covariance)
        weights = np.array([np.interp(np.log(shares), np.log(self.shares), row) for row in np.eye(len(known))])
        # Interpolation smooths away an evaluation's own noise. The variance from one share to the next has it twice.
        steps = np.diff(np.eye(len(known)))
        noise = np.interp(shares, self.shares[:-1], np.diag(steps.T @ known @ steps) / 2) * np.less(shares, 1)
        return np.array(self.gaps) @ weights, weights.T @ known @ weights + np.diag(noise)

    def _judged(self, points: Iterable[tuple[float, float]]) -> dict[float, float]:
        """The last evaluation in each twentieth of the run, from the first share that the finished runs show."""
        in_order = sorted((float(share), float(loss)) for share, loss in points)
        last = {_cell(share): (share, loss) for share, loss in in_order if share >= 0.98 * self.shares[0]}
        return dict(last.values())


def even_shares(first: float) -> Floats:
    """Those from `first` on."""
    return np.arange(max(1, _cell(first)), POINTS + 1, dtype=np.float64) / POINTS


def _cell(share: float) -> int:
    return math.ceil(share * POINTS - 1e-9)


def _interval(log_loss: float, reach: float) -> Interval:
    return Interval(*np.exp([log_loss, log_loss - reach, log_loss + reach]).tolist())
