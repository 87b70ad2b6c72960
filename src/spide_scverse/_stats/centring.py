"""The typical gene's slope, which is what moves with depth rather than with any one gene."""

import numpy as np

from spide_scverse._arrays import Array

# Centring assumes that most genes do not respond, so it fades in between these panel sizes.
FADE_GENES = np.array([8, 16])
# A few dozen genes out of a larger panel were probably picked by hand, for responding.
FADE_PICKED_GENES = np.array([50, 100])
MEAN_SHIFT_STEPS = 30
SETTLED = 1e-6
# Of the mode against the mean, for normal estimates.
EFFICIENCY = 0.65


def typical(estimate: Array, variance: Array, fade: Array = FADE_GENES) -> Array:
    """The mode over genes (the first axis) by mean shift from the median, ignoring NaN."""
    shape = estimate.shape[1:]
    if estimate.size == 0:
        return np.zeros(shape)
    estimate, variance = (values.reshape(len(values), -1).T.astype(float, order="C") for values in (estimate, variance))
    known = np.isfinite(estimate) & np.isfinite(variance)
    n_known, ordered = known.sum(1), np.sort(np.where(known, estimate, np.inf))
    moving = np.arange(len(known))
    centre = np.where(n_known, (ordered[moving, (n_known - 1) // 2] + ordered[moving, n_known // 2]) / 2, 0)
    estimate, precision = np.where(known, estimate, 0), np.divide(1, variance, out=np.zeros_like(variance), where=known)
    for _ in range(MEAN_SHIFT_STEPS):
        distance = estimate - centre[moving, None]
        weight = np.exp(-0.5 * np.minimum(distance**2 * precision, 200)) * precision
        total = weight.sum(1) + 1e-30
        step = np.einsum("ij,ij->i", weight, distance) / total
        centre[moving] += step
        unsettled = step**2 * total >= SETTLED
        if not unsettled.any():
            break
        moving, estimate, precision = moving[unsettled], estimate[unsettled], precision[unsettled]
    return (centre * np.interp(n_known, fade, (0, 1))).reshape(shape)


def centre_variance(variance: Array, pair: Array, background: Array, fade: Array) -> Array:
    """The noise that centring adds to each triplet, which no patient's residual shows."""
    share = np.interp(np.bincount(pair, background), fade, (0, 1))
    return (share**2 / (EFFICIENCY * np.bincount(pair, background / variance) + 1e-9))[pair]
