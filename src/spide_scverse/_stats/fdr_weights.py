"""Weights for the false discovery rate, from each triplet's other test.

A slope in one arm only shows in the pooled test and in the condition test, whose estimates are independent under the
null. So each may say where to spend the other's false discovery rate.
"""

import numpy as np
from scipy.special import ndtr

from spide_scverse._arrays import Array

# The share of all weight that follows the other test; the rest is spread evenly. More finds no more, and on real
# tissue it favours the triplets whose slopes vary most between patients.
SHARE = 0.3
# Where an effect in one arm begins to show in the other test.
PROMISING_P = 0.01
# Beyond this, an effect in one arm would need no help.
CERTAIN_P = 1e-6
# A noisier arm correlates the two tests, and most in the triplets that vary most between patients.
TAIL_OVER_BULK_CORRELATION = 2


def fdr_weights(own: Array, other: Array) -> Array:
    """Weights with a mean of 1, from the signed normal statistics of both tests. NaN says that the other is missing."""
    other = np.nan_to_num(other)
    size = np.minimum(np.abs(other), np.abs(other - _tail_correlation(own, other) * own))
    p = 2 * ndtr(-size)
    promise = (p + CERTAIN_P / 4) / (p + CERTAIN_P) / (p + PROMISING_P) ** 2
    return 1 + SHARE * (promise * len(p) / promise.sum() - 1)


def _tail_correlation(own: Array, other: Array) -> float:
    """From how often the signs agree, which true effects barely move, less two standard errors."""
    n = max(len(own), 1)
    agreement = np.sign(own * other).sum() / n
    bulk = np.sin(np.pi / 2 * np.sign(agreement) * max(abs(agreement) - 2 * n**-0.5, 0))
    return float(np.clip(TAIL_OVER_BULK_CORRELATION * bulk, -1, 1))
