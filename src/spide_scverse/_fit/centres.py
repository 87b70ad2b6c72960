"""Each pair's typical gene, and the trend that leakage leaves in markers."""

from dataclasses import replace

import numpy as np

from spide_scverse._arrays import Array, members
from spide_scverse._model.record import Fit, Status
from spide_scverse._run.threads import largest_first
from spide_scverse._stats.centring import typical
from spide_scverse._stats.markers import marker_trend


def centred(fit: Fit, n_jobs: int) -> Fit:
    genes, trend = fit.genes, np.zeros(fit.index.n_samples.shape[1:3])
    variance = np.maximum(genes.model_variance, genes.variance)
    for contrast, bandwidth in np.ndindex(trend.shape):
        variance[:, contrast, bandwidth][fit.status(contrast, bandwidth) != Status.TESTED] = np.nan

    def centres(rows: Array) -> Array:
        """Of the contrasts, then of their reference arms."""
        estimate = np.hstack([genes.estimate[rows], genes.reference_slope[rows]])
        return typical(estimate, np.hstack([variance[rows], variance[rows, 1:] / 2]), fit.centring)

    background = members(np.where(genes.background, genes.index, -1), len(fit.index_names))
    centre, reference_centre = np.split(np.stack(largest_first(centres, background, n_jobs)), [len(trend)], 1)
    for contrast, bandwidth in np.ndindex(trend.shape):
        at = (slice(None), contrast, bandwidth)
        estimate, loading = genes.estimate[at] - centre[at][genes.index], fit.marker_loading(bandwidth)
        known = np.isfinite(variance[at]) & genes.background[:, None] & (loading > 0)
        trend[contrast, bandwidth] = marker_trend(estimate[known], variance[at][known], loading[known])
    # Either arm may leak more, but leakage only ever adds counts.
    trend[0] = trend[0].clip(0)
    return replace(fit, centre=centre, reference_centre=reference_centre, marker_trend=trend)
