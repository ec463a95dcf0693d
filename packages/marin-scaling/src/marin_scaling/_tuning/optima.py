"""Each cell's best point, which lies between the points that were tried."""

from collections.abc import Sequence

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._tuning.grid import Cell

# In log loss. A run further above its cell's best than this has diverged or is far too slow, whatever its number.
FAR_ABOVE = 0.15
_NOISE = 5e-4
# In log loss: a point this far above its cell's best counts a quarter.
_REACH = 0.005
# The least curvature of log loss in a log setting. It keeps a flat or noisy direction from throwing the optimum far.
_LEAST_CURVATURE = 1e-3


def bowls(cells: Sequence[Cell]) -> Floats:
    """The bottoms of quadratics that all cells share the shape of.

    A shared shape needs few points in any one cell, which suits a thin grid.
    """
    weighted = [_near(cell) for cell in cells]
    curvature = _curvature(weighted)
    bottoms = []
    for cell, (offset, excess, scale) in zip(cells, weighted, strict=True):
        steps = np.array([cell.step(0), cell.step(1)])
        # The excess is level - bottom' H offset + offset' H offset / 2. The last rows hold it near the best run.
        design = np.column_stack([np.ones(len(offset)), -offset @ curvature]) * scale[:, None]
        rest = (excess - ((offset @ curvature) * offset).sum(1) / 2) * scale
        anchor = np.column_stack([np.zeros(2), np.diag(_NOISE / steps)])
        bottom = np.linalg.lstsq(np.vstack([design, anchor]), np.append(rest, [0, 0]))[0][1:]
        reachable = np.maximum(steps, np.abs(offset[excess < _REACH]).max(0)) * np.isin([0, 1], cell.varied)
        bottoms.append(cell.best + np.clip(bottom, -reachable, reachable))
    return np.array(bottoms)


def _near(cell: Cell) -> tuple[Floats, Floats, Floats]:
    kept = cell.excess < FAR_ABOVE
    excess = cell.excess[kept]
    # Where the grid is coarse for its valley, the best's neighbours must still count.
    reach = max(_REACH, np.sort(excess)[: 2 * len(cell.varied) + 1][-1] / 2)
    return cell.points[kept] - cell.best, excess, 1 / (1 + (excess / reach) ** 2)


def _curvature(weighted: Sequence[tuple[Floats, Floats, Floats]]) -> Floats:
    """From what is left of each cell's points once its own level and slopes are taken out."""
    rests = []
    for offset, excess, scale in weighted:
        rate, batch = offset.T
        own = np.column_stack([np.ones(len(offset)), offset]) * scale[:, None]
        shared = np.column_stack([rate**2 / 2, rate * batch, batch**2 / 2, excess]) * scale[:, None]
        rests.append(shared - own @ np.linalg.lstsq(own, shared)[0])
    rest = np.vstack([*rests, 1e-3 * np.eye(3, 4)])
    rate_rate, rate_batch, batch_batch = np.linalg.lstsq(rest[:, :3], rest[:, 3])[0]
    values, vectors = np.linalg.eigh([[rate_rate, rate_batch], [rate_batch, batch_batch]])
    return np.asarray(vectors * np.maximum(values, _LEAST_CURVATURE) @ vectors.T)
