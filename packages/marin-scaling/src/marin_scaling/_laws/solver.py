"""Levenberg-Marquardt within bounds, from many starts at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from marin_scaling._arrays import Floats

# Parameters [start, parameter] -> residuals [start, run] and their Jacobian [start, parameter, run].
Residuals = Callable[[Floats], tuple[Floats, Floats]]


class Solutions(NamedTuple):
    """One row for each start, the best first."""

    parameters: Floats
    objective: Floats
    converged: NDArray[np.bool_]


def minimise(
    residuals: Residuals, starts: Floats, bounds: tuple[Floats, Floats], delta: float, steps: int, tolerance: float
) -> Solutions:
    """Minimise the summed Huber loss of the residuals. An infinite `delta` gives half their summed squares.

    A start has converged when a step improves it by less than `tolerance` times its objective. Every test is
    relative, so the answer does not depend on the scale of the objective.
    """
    lower, upper = bounds
    point = np.clip(starts, lower, upper)
    error, jacobian = residuals(point)
    objective = _huber(error, delta)
    damping = np.full(len(point), 1e-2)
    converged = np.zeros(len(point), dtype=bool)
    identity = np.eye(point.shape[1])
    for _ in range(steps):
        live = np.flatnonzero(~converged)
        if not len(live):
            break
        here, slopes, size = point[live], jacobian[live], np.abs(error[live])
        gradient = (slopes @ np.clip(error[live], -delta, delta)[..., None])[..., 0]
        pinned = ((here <= lower) & (gradient > 0)) | ((here >= upper) & (gradient < 0))
        slopes = np.where(pinned[..., None], 0.0, slopes)
        # Beyond delta the loss is straight. Lending it curvature, as reweighted least squares does, is safe but
        # crawls, so the loan shrinks with the damping.
        loan = np.minimum(1.0, 10 * np.sqrt(damping[live]))[:, None]
        weight = np.where(size <= delta, 1.0, loan * np.minimum(delta, size) / np.maximum(size, 1e-300))
        curvature = (slopes * weight[:, None]) @ slopes.transpose(0, 2, 1)
        ridge = damping[live] * np.trace(curvature, axis1=1, axis2=2) / len(identity) + 1e-300
        step = np.linalg.solve(curvature + ridge[:, None, None] * identity, np.where(pinned, 0.0, gradient)[..., None])

        trial = np.clip(here - step[..., 0], lower, upper)
        trial_error, trial_jacobian = residuals(trial)
        trial_objective = _huber(trial_error, delta)
        gain = objective[live] - trial_objective
        better = gain > 0
        converged[live] = np.where(better, (gain <= tolerance * trial_objective) & (damping[live] < 1e-4), False)
        converged[live] |= damping[live] > 1e4  # Not even a tiny step downhill helps.
        damping[live] = np.maximum(damping[live] * np.where(better, 0.2, 8.0), 1e-14)
        moved = live[better]
        point[moved], objective[moved] = trial[better], trial_objective[better]
        error[moved], jacobian[moved] = trial_error[better], trial_jacobian[better]
    order = np.argsort(objective, kind="stable")
    return Solutions(point[order], objective[order], converged[order])


def _huber(error: Floats, delta: float) -> Floats:
    size = np.abs(error)
    inner = np.minimum(size, delta)
    total: Floats = (inner * (size - inner / 2)).sum(axis=1)
    return total
