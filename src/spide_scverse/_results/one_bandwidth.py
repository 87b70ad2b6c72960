"""The p-values of one contrast at one bandwidth."""

from dataclasses import dataclass, field

import numpy as np

from spide_scverse._arrays import Array, middle
from spide_scverse._model import Fit, Options, Status
from spide_scverse._results.leak_doubt import UNSEEN_FOR_LIGANDS, unseen_leakage
from spide_scverse._results.posterior import Posterior
from spide_scverse._results.shared_state import shared_slopes
from spide_scverse._results.spill import spill_in_slopes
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
    _posteriors: dict[int, Posterior] = field(default_factory=dict)

    def __post_init__(self) -> None:
        fit, at = self.fit, (self.contrast, self.bandwidth)
        self.estimate = fit.genes.estimate[:, *at].astype(float)
        self.tested = (fit.status(*at) == Status.TESTED) & tested_index_types(fit, self.options)[fit.genes.index, None]
        if self.known_pvalue is None:
            self.panel_pvalue = np.full(self.tested.shape, np.nan)
            for kind, niches in enumerate(fit.kinds):
                self.panel_pvalue[self.tested & niches] = self.posterior(kind).pvalue()
        else:
            self.panel_pvalue = self.known_pvalue
        self.pvalue = np.where(fit.genes.reported[:, None] & fit.niche_reported, self.panel_pvalue, np.nan)

    def posterior(self, kind: int) -> Posterior:
        """For the tested triplets of one kind of niche, row by row."""
        if kind not in self._posteriors:
            fit, genes, (row, niche) = self.fit, self.fit.genes, np.nonzero(self.tested & self.fit.kinds[kind])
            bandwidth = self.bandwidth if fit.has_bandwidth[fit.kinds[kind]].all() else middle(fit.sigmas.tolist())
            about = {
                "gene": genes.gene[row].astype(int),
                "index_type": genes.index[row].astype(int),
                "niche_type": niche,
                "mean_count": genes.mean_count[row],
                "tile_variance": genes.tile_variance[row, bandwidth],
                "tail_df": _tail_df(fit, row, bandwidth, niche),
                "background": genes.background[row],
            }
            found, unseen = genes.picked(row, self.contrast, self.bandwidth, niche), unseen_leakage(fit, self.contrast)
            shared, variance = np.zeros((2, len(row)))
            if fit.niches[fit.kinds[kind].argmax()].kind == "ligand":
                shared, variance = shared_slopes(fit, row, self.contrast, self.bandwidth, niche)
                unseen *= UNSEEN_FOR_LIGANDS if fit.adjust else 1
            if fit.has_spots:
                variance = spill_in_slopes(fit, self.contrast, self.bandwidth)[row, niche]
            self._posteriors[kind] = Posterior.learn(fit, found, about, unseen[row] ** 2 + variance, shared)
        return self._posteriors[kind]

    def errors(self, row: Array, niche: Array, alpha: Array) -> tuple[Array, Array]:
        """The standard errors of some tested triplets, and the half-widths of their intervals."""
        errors = np.empty((2, len(row)))
        for kind, niches in enumerate(self.fit.kinds):
            position, own = np.cumsum(self.tested & niches).reshape(self.tested.shape) - 1, niches[niche]
            errors[:, own] = self.posterior(kind).errors(position[row[own], niche[own]], alpha[own])
        return errors[0], errors[1]

    def inflation(self, rows: Array) -> float:
        pvalues = self.pvalue[rows]
        return inflation(pvalues[np.isfinite(pvalues)])


def tested_index_types(fit: Fit, options: Options) -> Array:
    return (fit.n_contributing >= options.min_samples) & fit.index_reported


def _tail_df(fit: Fit, row: Array, bandwidth: int, niche: Array) -> Array:
    """An estimate sums a residual times a niche over the cells, so few cells leave it with the tails of both."""
    index, mean, dispersion = fit.genes.index[row], fit.genes.mean_count[row], fit.genes.dispersion[row, bandwidth]
    residual_kurtosis = 3 + 6 * dispersion + 1 / (mean * (1 + dispersion * mean))
    kurtosis = residual_kurtosis * fit.index.niche_kurtosis[index, bandwidth, niche] / fit.index.n_cells.sum(1)[index]
    return np.maximum(6 / kurtosis, MIN_TAIL_DF)
