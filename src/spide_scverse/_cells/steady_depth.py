"""The depth of cells that a few dozen markers were measured in."""

import numpy as np

from spide_scverse._arrays import Array, members

# So many markers, or this share of them, have the full weight.
STEADY_MARKERS, STEADY_SHARE = 8, 0.25
ROUNDS = 3
# Over the mean. A cell that has only markers of little weight would otherwise lie far out on the log scale.
MIN_DEPTH = 0.05


def steady_depth(values: Array, unit: Array, niches: Array) -> Array:
    """A mean of the markers (cells, markers) over their own means, weighted towards those that follow no niche.

    In a small panel, a few markers that respond or spill over would move a plain mean, and so all the other markers.
    `niches` (cells, niches) are centred. Slopes are taken unit by unit, so the weights are blind to the condition.
    """
    values = values[:, values.any(0)]
    mean, units = values.mean(0, dtype=float), members(unit)
    level = np.stack([values[rows].mean(0, dtype=float) for rows in units]) / mean
    slopes = np.stack([niches[rows].T @ values[rows] / len(rows) for rows in units]) / mean
    weights, n_steady = mean / (mean + 1), max(STEADY_MARKERS, int(STEADY_SHARE * len(mean)))
    for _ in range(ROUNDS):
        of_depth = slopes @ weights / (level @ weights)[:, None]
        own = slopes - of_depth[..., None] * level[:, None]
        unsteady = np.tensordot(np.bincount(unit), own**2, 1).max(0) + 1e-12
        weights = np.minimum(np.sort(unsteady)[:n_steady][-1] / unsteady, 1) ** 2 * mean / (mean + 1)
    return (values @ (weights / mean / weights.sum()).astype(np.float32)).clip(MIN_DEPTH)
