"""From p-values to combined p-values, statistics, q-values and the inflation factor."""

import numpy as np
from scipy import special
from scipy.stats import false_discovery_control

from spide_scverse._arrays import Array

# A p-value near 1 would hide any small one.
MAX_COMBINED_P = 0.99
MEDIAN_CHI_SQUARED = float(special.chdtri(1, 0.5))


def cauchy(pvalues: Array) -> Array:
    """Combine the last axis with equal weights, ignoring NaN. A lone p-value stays as it is."""
    n = np.isfinite(pvalues).sum(-1)
    total = np.nansum(1 / np.tan(np.pi * np.minimum(pvalues, MAX_COMBINED_P)), -1)
    return np.where(n > 1, np.arctan2(n, total) / np.pi, np.fmin.reduce(pvalues, -1))


def signed_statistic(pvalue: Array, estimate: Array) -> Array:
    """The normal quantile of a two-sided p-value, with the estimate's sign."""
    return np.copysign(special.ndtri(pvalue / 2), estimate)


def inflation(pvalues: Array) -> float:
    """λ, the median squared statistic over its value under the null."""
    return float(np.median(special.ndtri(pvalues / 2) ** 2) / MEDIAN_CHI_SQUARED) if len(pvalues) else np.nan


def empirical_fdp(pvalues: Array, null: Array) -> Array:
    """Benjamini-Hochberg on each p-value's rank among null p-values, so never below what those can resolve."""
    return false_discovery_control((1 + np.searchsorted(np.sort(null), pvalues, "right")) / (1 + len(null)))
