"""The p-values of one contrast at one bandwidth."""

from dataclasses import dataclass

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._model import Fit, Options, Status
from spide_scverse._results.leak_doubt import unseen_leakage
from spide_scverse._results.posterior import Posterior
from spide_scverse._stats.combining import inflation

# Heavier tails than these would only come from a handful of cells, whose patients the sandwich already doubts.
MIN_TAIL_DF = 10


@dataclass
class BandwidthTest:
    """`estimate`, `tested` and the p-values are (rows, niches). `pvalue` is NaN too for what is not reported."""

    fit: Fit
    options: Options
    contrast: int
    bandwidth: int
    known_pvalue: Array | None = None  # from an earlier test with the same options
    _posterior: Posterior | None = None

    def __post_init__(self) -> None:
        fit, at = self.fit, (self.contrast, self.bandwidth)
        self.estimate = fit.genes.estimate[:, *at].astype(float)
        self.tested = (fit.status(*at) == Status.TESTED) & tested_index_types(fit, self.options)[fit.genes.index, None]
        if self.known_pvalue is None:
            self.panel_pvalue = np.full(self.tested.shape, np.nan)
            self.panel_pvalue[self.tested] = self.posterior().pvalue()
        else:
            self.panel_pvalue = self.known_pvalue
        self.pvalue = np.where(fit.genes.reported[:, None] & fit.niche_reported, self.panel_pvalue, np.nan)

    def posterior(self) -> Posterior:
        """For the tested triplets, row by row."""
        if self._posterior is None:
            fit, genes, (row, niche) = self.fit, self.fit.genes, np.nonzero(self.tested)
            about = {
                "gene": genes.gene[row].astype(int),
                "index_type": genes.index[row].astype(int),
                "niche_type": niche,
                "mean_count": genes.mean_count[row],
                "tile_variance": genes.tile_variance[row, self.bandwidth],
                "tail_df": _tail_df(fit, row, self.bandwidth, niche),
                "background": genes.background[row],
            }
            found, unseen = genes.at(row, self.contrast, self.bandwidth, niche), unseen_leakage(fit, self.contrast)
            self._posterior = Posterior.learn(fit, found, about, unseen[row] ** 2)
        return self._posterior

    def errors(self, row: Array, niche: Array, alpha: Array) -> tuple[Array, Array]:
        """The standard errors of some tested triplets, and the half-widths of their intervals."""
        return self.posterior().errors(np.cumsum(self.tested).reshape(self.tested.shape)[row, niche] - 1, alpha)

    def inflation(self, rows: Array) -> float:
        pvalues = self.pvalue[rows]
        return inflation(pvalues[np.isfinite(pvalues)])


def tested_index_types(fit: Fit, options: Options) -> Array:
    return fit.n_contributing >= options.min_samples


def _tail_df(fit: Fit, row: Array, bandwidth: int, niche: Array) -> Array:
    """An estimate sums a residual times a niche over the cells, so few cells leave it with the tails of both."""
    index, mean, dispersion = fit.genes.index[row], fit.genes.mean_count[row], fit.genes.dispersion[row, bandwidth]
    residual_kurtosis = 3 + 6 * dispersion + 1 / (mean * (1 + dispersion * mean))
    kurtosis = residual_kurtosis * fit.index.niche_kurtosis[index, bandwidth, niche] / fit.index.n_cells.sum(1)[index]
    return np.maximum(6 / kurtosis, MIN_TAIL_DF)
