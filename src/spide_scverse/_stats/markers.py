"""What is left of leakage after the cell model: slopes that rise with a gene's share in the niche type.

Processes, doublets and cells out of plane reach further than touching cells do, and in bursts.
"""

import numpy as np

from spide_scverse._arrays import Array

# The marker ratios at which a gene begins to follow the trend, and at which it has half of it.
MIN_RATIO = 3.0
HALF_RATIO = 25.0
# The SD between genes of what is left, as a share of the trend.
SCATTER = 0.3
MIN_Z = 2.0
HUBER_Z = 1.5


def exposure(marker_ratio: Array) -> Array:
    """From 0, for a gene that is not much more common in the niche type, to 1."""
    excess = (marker_ratio - MIN_RATIO).clip(0)
    return excess / (excess + HALF_RATIO - MIN_RATIO)


def marker_trend(estimate: Array, variance: Array, loading: Array) -> float:
    """The robust slope of estimates on their loadings through the origin, or 0 where it could be chance."""
    trend, error = 0.0, np.inf
    for _ in range(10):
        sd = np.sqrt(variance + (SCATTER * trend * loading) ** 2)
        z, x = (estimate - trend * loading) / sd, loading / sd
        weight = HUBER_Z / np.maximum(np.abs(z), HUBER_Z)
        information = weight @ x**2 + 1e-9
        trend += float((weight * x) @ z / information)
        error = float(np.sqrt(max(((weight * x * z) ** 2).sum(), information)) / information)
    return trend * float(np.interp(abs(trend) / error, (MIN_Z, 2 * MIN_Z), (0, 1)))


MIN_PLAUSIBLE_RATE = 0.05
