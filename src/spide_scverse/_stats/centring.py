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
# How hard each step of a regression over genes weighs down those that respond.
ROBUST_POWERS = (0.5, 0.5, 1, 1, 1, 2, 2, 2)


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


def explained_by(columns: Array, estimate: Array, variance: Array, background: Array) -> Array:
    """How far each gene lies from the typical one, by a robust regression over the `background` on some columns.

    Each coefficient has a prior SD of 1.
    """
    if estimate.size == 0 or not background.any():
        return np.zeros(estimate.shape)
    x = np.column_stack([np.ones(len(columns)), columns - np.median(columns[background], 0)])
    y, precision = (values[background].reshape(background.sum(), -1) for values in (estimate, 1 / variance))
    known, own = np.isfinite(y) & np.isfinite(precision), x[background]
    y, precision, coefficients = (
        np.where(known, y, 0),
        np.where(known, precision, 0),
        np.zeros((y.shape[1], x.shape[1])),
    )
    for power in ROBUST_POWERS:
        weight = precision / (1 + (y - own @ coefficients.T) ** 2 * precision / 4) ** power
        gram = np.stack([own.T * column @ own for column in weight.T]) + np.eye(x.shape[1])
        coefficients = np.linalg.solve(gram, ((weight * y).T @ own)[..., None])[..., 0]
    return (x[:, 1:] @ coefficients[:, 1:].T).reshape(estimate.shape)
