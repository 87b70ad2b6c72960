"""From the record of a fit to p-values and q-values. No counts are read."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import false_discovery_control

from spide_scverse._arrays import Array
from spide_scverse._fit.record import Fit, Status
from spide_scverse._stats.centring import centre_variance
from spide_scverse._stats.combining import cauchy, inflation, signed_statistic
from spide_scverse._stats.markers import SCATTER
from spide_scverse._stats.moderation import Triplets, VariancePosterior
from spide_scverse._stats.weights import fdr_weights

MIN_TAIL_DF = 10


@dataclass(frozen=True)
class BandwidthTest:
    """One contrast at one bandwidth."""

    bandwidth: int
    position: Array  # (rows, niches): where each tested triplet lies in `posterior`
    posterior: VariancePosterior
    estimate: Array  # (rows, niches), centred
    pvalue: Array  # (rows, niches): NaN for triplets that are not tested or not reported

    def inflation(self, rows: Array) -> float:
        pvalues = self.pvalue[rows]
        return inflation(pvalues[np.isfinite(pvalues)])


@dataclass(frozen=True)
class ContrastTest:
    """One contrast, combined over bandwidths."""

    contrast: int
    bandwidths: list[BandwidthTest]
    pvalue: Array  # (rows, niches)
    weight: Array  # (rows, niches)

    @property
    def weighted_pvalue(self) -> Array:
        return np.minimum(self.pvalue / self.weight, 1)

    def qvalue(self) -> Array:
        """Weighted Benjamini-Hochberg (rows, niches)."""
        qvalue = self.weighted_pvalue
        tested = np.isfinite(qvalue)
        qvalue[tested] = false_discovery_control(qvalue[tested])
        return qvalue


def run_tests(fit: Fit, bandwidths: list[int], min_samples: int, weighted: bool) -> list[ContrastTest]:
    """Every contrast, the pooled one first."""
    enough = fit.patients(fit.index.n_cells > 0) >= min_samples
    tests = [[_at_bandwidth(fit, contrast, b, enough) for b in bandwidths] for contrast in range(len(fit.contrasts))]
    pvalues = [cauchy(np.stack([one.pvalue for one in test], -1)) for test in tests]
    weights = [np.ones_like(pvalue) for pvalue in pvalues]
    if weighted and len(tests) > 1:
        statistics = [signed_statistic(pvalue, _direction(test)) for pvalue, test in zip(pvalues, tests, strict=True)]
        for contrast, (name, own) in enumerate(zip(fit.contrasts["test"], statistics, strict=True)):
            tested, others = np.isfinite(own), statistics[:1] if contrast else statistics[1:]
            weights[contrast][tested] = np.mean([fdr_weights(name, own[tested], z[tested]) for z in others], 0)
    return [ContrastTest(number, *parts) for number, parts in enumerate(zip(tests, pvalues, weights, strict=True))]


def _direction(tests: list[BandwidthTest]) -> Array:
    """A number with the sign that the strongest bandwidths have."""
    return np.nansum([np.sign(test.estimate) / test.pvalue for test in tests], 0)


def _at_bandwidth(fit: Fit, contrast: int, bandwidth: int, index_tested: Array) -> BandwidthTest:
    genes = fit.genes
    tested = (fit.status(contrast, bandwidth) == Status.TESTED) & index_tested[genes.index, None]
    row, niche = np.nonzero(tested)
    at, pair = (row, contrast, bandwidth, niche), genes.index[row].astype(int) * tested.shape[1] + niche
    model_variance = genes.model_variance[at].astype(float)
    sandwich_variance = np.maximum(genes.sandwich_variance[at], 1e-6 * model_variance)
    # All patients share these two errors, so the sandwich cannot see them.
    unseen = centre_variance(np.maximum(model_variance, sandwich_variance), pair, genes.background[row])
    unseen += (SCATTER * fit.leftover(contrast, bandwidth)[tested]) ** 2
    triplets = Triplets(
        model_variance=model_variance + unseen,
        sandwich_variance=sandwich_variance + unseen,
        df=genes.df[at].astype(float),
        gene=genes.gene[row].astype(int),
        index_type=genes.index[row].astype(int),
        niche_type=niche,
        mean_count=genes.mean_count[row],
        tile_variance=genes.tile_variance[row, bandwidth],
        tail_df=_tail_df(fit, row, bandwidth, niche),
        background=genes.background[row],
    )
    estimate = genes.estimate[:, contrast, bandwidth] - fit.typical(contrast, bandwidth)
    posterior = VariancePosterior.learn(triplets)
    pvalue = np.full(tested.shape, np.nan)
    pvalue[tested] = posterior.pvalue(estimate[tested])
    pvalue[~(genes.reported[:, None] & fit.niche_reported)] = np.nan
    return BandwidthTest(bandwidth, np.cumsum(tested).reshape(tested.shape) - 1, posterior, estimate, pvalue)


def _tail_df(fit: Fit, row: Array, bandwidth: int, niche: Array) -> Array:
    """An estimate sums a residual times a niche over the cells, so few cells leave it with the tails of both."""
    index, mean, dispersion = fit.genes.index[row], fit.genes.mean_count[row], fit.genes.dispersion[row, bandwidth]
    residual_kurtosis = 3 + 6 * dispersion + 1 / (mean * (1 + dispersion * mean))
    kurtosis = residual_kurtosis * fit.index.niche_kurtosis[index, bandwidth, niche] / fit.index.n_cells.sum(1)[index]
    return np.maximum(6 / kurtosis, MIN_TAIL_DF)
