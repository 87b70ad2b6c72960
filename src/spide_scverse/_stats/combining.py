"""From p-values to combined p-values, statistics and the inflation factor."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import special

from spide_scverse._arrays import Array
from spide_scverse._stats.fdr import benjamini_hochberg

# A p-value near 1 would hide any small one.
MAX_COMBINED_P = 0.99
MIN_PVALUE = 1e-300
MAX_CORRELATED_STATISTIC = 4
INVERSE_DF = np.linspace(1e-9, 2, 1001)
MEDIAN_CHI_SQUARED = float(special.chdtri(1, 0.5))


def student_pvalue(estimate: Array, variance: Array, df: Array) -> Array:
    return (2 * special.stdtr(df, -np.abs(estimate) / np.sqrt(variance, dtype=float))).clip(MIN_PVALUE, 1)


def student_errors(variance: Array, df: Array, alpha: Array | float) -> tuple[Array, Array]:
    """Standard errors, and the half-widths of intervals at level 1 - alpha."""
    level, levels = pd.factorize(np.broadcast_to(alpha, df.shape))
    table = np.concatenate([np.empty(0), *map(_log_quantiles, levels)])
    position = np.fmin(1 / df, INVERSE_DF[-2]) / (INVERSE_DF[1] - INVERSE_DF[0])
    below = position.astype(int)
    low, high = (table.take(level * len(INVERSE_DF) + below + step) for step in (0, 1))
    quantile = np.where(np.isnan(df), np.nan, np.exp(low + (position - below) * (high - low)))
    return np.sqrt(variance), quantile * np.sqrt(variance)


@cache
def _log_quantiles(alpha: float) -> Array:
    """They are all but linear in 1 / df, and interpolating is ten times as quick."""
    return np.log(-special.stdtrit(1 / INVERSE_DF, alpha / 2))


def cauchy(pvalues: Array) -> Array:
    """Combine the last axis with equal weights, ignoring NaN. A lone p-value stays as it is."""
    if pvalues.shape[-1] == 1:
        return pvalues[..., 0]
    n = np.isfinite(pvalues).sum(-1)
    total = np.nansum(1 / np.tan(np.pi * np.minimum(pvalues, MAX_COMBINED_P)), -1)
    return np.where(n > 1, np.arctan2(n, total) / np.pi, np.fmin.reduce(pvalues, -1))


def brown(pvalues: Array, squared_correlation: Array) -> Array:
    """Combine each row's two-sided p-values by Fisher's sum, read against a chi-squared with the same two moments."""
    tested = np.isfinite(pvalues).astype(float)
    covariance = 3.9 * squared_correlation + 0.1 * squared_correlation**2
    n = np.where(tested.any(1), tested.sum(1), np.nan)
    scale = np.maximum(((tested @ covariance) * tested).sum(1) / (4 * n), 1)
    return special.chdtrc(2 * n / scale, -2 * np.nansum(np.log(pvalues), 1) / scale).clip(MIN_PVALUE, 1)


def squared_correlations(statistics: Array) -> Array:
    """Between the columns, over the rows that have both, less the part that is noise."""
    known = np.isfinite(statistics).astype(float)
    z = np.nan_to_num(statistics).clip(-MAX_CORRELATED_STATISTIC, MAX_CORRELATED_STATISTIC)
    squares, n = (z**2).T @ known + 1e-12, known.T @ known
    squared = (z.T @ z) ** 2 / (squares * squares.T)
    # With too few rows to tell, the columns count as one.
    return np.where(n > 2, squared - (1 - squared) / (n - 1).clip(1), 1)


def signed_statistic(pvalue: Array, estimate: Array) -> Array:
    """The normal quantile of a two-sided p-value, with the estimate's sign."""
    return np.copysign(special.ndtri(pvalue / 2), estimate)


def inflation(pvalues: Array) -> float:
    """λ, the median squared statistic over its value under the null."""
    return float(np.median(special.ndtri(pvalues / 2) ** 2) / MEDIAN_CHI_SQUARED) if len(pvalues) else np.nan


def empirical_fdp(pvalues: Array, null: Array) -> Array:
    """Benjamini-Hochberg on each p-value's rank among null p-values, so never below what those can resolve."""
    return benjamini_hochberg((1 + np.searchsorted(np.sort(null), pvalues, "right")) / (1 + len(null)))
