"""The depth of cells in which a few dozen markers were measured.

A few markers that respond, spill over or stain brightly would move a plain sum, and so all the other markers.
"""

import numpy as np

from spide_scverse._arrays import Array, group_codes, group_means, members

# So many markers, or this share of them, have the full weight.
STEADY_MARKERS, STEADY_SHARE = 8, 0.25
ROUNDS = 3
# Over the unit's mean. A cell that has only markers of little weight would otherwise lie far out on the log scale.
MIN_DEPTH = 0.05


def steady_depth(values: Array, unit: Array, patient: Array, niches: Array) -> Array:
    """From `values` (cells, markers) and centred `niches` (cells, niches). `patient` has a code per unit."""
    values, n_cells = values[:, values.any(0)], np.bincount(unit)
    mean, units = values.mean(0, dtype=float), members(unit)
    level = np.stack([values[rows].mean(0, dtype=float) for rows in units]) / mean
    slopes = np.stack([niches[rows].T @ values[rows] / len(rows) for rows in units]) / mean
    weights = _weights(level, slopes, n_cells, mean / (mean + 1))
    relative = values @ (weights / mean).astype(np.float32) / (level @ weights)[unit]
    bright = mean >= min(np.median(mean), 1)
    logs = np.log(level + 0.5 / np.outer(n_cells, mean))[:, bright]
    return relative.clip(MIN_DEPTH) * np.exp(_typical_level(logs, group_codes(patient)))[unit]


def _weights(level: Array, slopes: Array, n_cells: Array, most: Array) -> Array:
    """Less for a marker that follows any niche. Slopes are squared unit by unit, so this is blind to the condition."""
    weights, n_steady = most, max(STEADY_MARKERS, int(STEADY_SHARE * len(most)))
    for _ in range(ROUNDS):
        of_depth = slopes @ weights / (level @ weights)[:, None]
        unsteady = np.tensordot(n_cells, (slopes - of_depth[..., None] * level[:, None]) ** 2, 1).max(0) + 1e-12
        weights = most * np.minimum(np.sort(unsteady)[:n_steady][-1] / unsteady, 1) ** 2
    return weights


def _typical_level(logs: Array, patient: Array) -> Array:
    """Each unit's median marker. What differs within a patient is known far better, and has a median of its own."""
    of_patient = group_means(patient, logs)[patient]
    return np.asarray(np.median(of_patient, 1) + np.median(logs - of_patient, 1))
