"""From the record of a fit to p-values and q-values. No counts are read."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from spide_scverse._arrays import Array, members
from spide_scverse._fit.cohort import Options, Resources
from spide_scverse._fit.record import Fit, Status
from spide_scverse._fit.workers import threads
from spide_scverse._stats.centring import centre_variance
from spide_scverse._stats.combining import brown, cauchy, inflation, signed_statistic, squared_correlations
from spide_scverse._stats.fdr import benjamini_hochberg, hierarchical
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
    panel_pvalue: Array  # (rows, niches): with those that are not reported

    def inflation(self, rows: Array) -> float:
        pvalues = self.pvalue[rows]
        return inflation(pvalues[np.isfinite(pvalues)])


@dataclass(frozen=True)
class Family:
    """The tests of one level of the hierarchy."""

    pvalue: Array
    qvalue: Array


@dataclass(frozen=True)
class ContrastTest:
    """One contrast, combined over bandwidths."""

    contrast: int
    bandwidths: list[BandwidthTest]
    weight: Array  # (rows, niches)
    triplets: Family  # (rows, niches)
    by_index: Family  # (rows,)
    by_gene: Family  # (genes,)


def run_tests(fit: Fit, bandwidths: list[int], options: Options, n_jobs: int | None = None) -> list[ContrastTest]:
    """Every contrast, the pooled one first."""
    enough = tested_index_types(fit, options)
    with threads(Resources(n_jobs=n_jobs) if n_jobs else None) as workers:
        pending = [workers.map(partial(_at_bandwidth, fit, enough, c), bandwidths) for c in range(len(fit.contrasts))]
        tests = [list(one) for one in pending]
        combined = list(workers.map(_over_bandwidths, tests))
        return list(workers.map(partial(_contrast_test, fit, options, combined), range(len(tests)), tests))


def tested_index_types(fit: Fit, options: Options) -> Array:
    return fit.patients(fit.index.n_cells > 0) >= options.min_samples


def _over_bandwidths(tests: list[BandwidthTest]) -> tuple[Array, Array]:
    """The combined p-values, and their statistics with the sign that the strongest bandwidths have."""
    pvalue = cauchy(np.stack([test.pvalue for test in tests], -1))
    return pvalue, signed_statistic(pvalue, np.nansum([np.sign(test.estimate) / test.pvalue for test in tests], 0))


def _contrast_test(
    fit: Fit, options: Options, combined: list[tuple[Array, Array]], contrast: int, tests: list[BandwidthTest]
) -> ContrastTest:
    (pvalue, own), others = combined[contrast], combined[:1] if contrast else combined[1:]
    weight, tested, name = np.ones_like(pvalue), np.isfinite(own), fit.contrasts["test"].iloc[contrast]
    if options.weighted and options.procedure == "bh" and others:
        weight[tested] = np.mean([fdr_weights(name, own[tested], z[tested]) for _, z in others], 0)
    return ContrastTest(contrast, tests, weight, *_families(fit, tests, pvalue, weight, options))


def _families(fit: Fit, tests: list[BandwidthTest], pvalue: Array, weight: Array, options: Options) -> list[Family]:
    if options.combine == "brown":
        combined = zip(*(_by_brown(fit, test) for test in tests), strict=True)
        by_index, by_gene = (cauchy(np.stack(level, -1)) for level in combined)
    else:
        by_index = cauchy(pvalue)
        by_gene = cauchy(_per_gene(fit, by_index))
    if options.procedure == "hierarchical":
        gene_q, *within = hierarchical(by_gene, _per_gene(fit, by_index), _per_gene(fit, pvalue))
        index_q, triplet_q = (qvalue[fit.genes.gene, fit.genes.index] for qvalue in within)
    else:
        gene_q, index_q = benjamini_hochberg(by_gene), benjamini_hochberg(by_index)
        triplet_q = benjamini_hochberg(np.minimum(pvalue / weight, 1).ravel()).reshape(pvalue.shape)
    return [Family(pvalue, triplet_q), Family(by_index, index_q), Family(by_gene, gene_q)]


def _per_gene(fit: Fit, values: Array) -> Array:
    """Values (rows, ...) as (genes, index types, ...)."""
    spread = np.full((len(fit.gene_names), len(fit.index_names), *values.shape[1:]), np.nan)
    spread[fit.genes.gene, fit.genes.index] = values
    return spread


def _by_brown(fit: Fit, test: BandwidthTest) -> tuple[Array, Array]:
    """Per row and per gene, with the correlations that the statistics have over the panel."""
    statistics, n_niches = signed_statistic(test.panel_pvalue, test.estimate), len(fit.niche_names)
    squared = squared_correlations(_per_gene(fit, statistics).reshape(len(fit.gene_names), -1))
    by_index = np.empty(len(statistics))
    for index, rows in enumerate(members(fit.genes.index)):
        own = slice(index * n_niches, (index + 1) * n_niches)
        by_index[rows] = brown(test.pvalue[rows], squared[own, own])
    return by_index, brown(_per_gene(fit, test.pvalue).reshape(len(fit.gene_names), -1), squared)


def _at_bandwidth(fit: Fit, index_tested: Array, contrast: int, bandwidth: int) -> BandwidthTest:
    genes = fit.genes
    tested = (fit.status(contrast, bandwidth) == Status.TESTED) & index_tested[genes.index, None]
    row, niche = np.nonzero(tested)
    at, pair = (row, contrast, bandwidth, niche), genes.index[row].astype(int) * tested.shape[1] + niche
    model_variance = genes.model_variance[at].astype(float)
    sandwich_variance = np.maximum(genes.variance[at], 1e-6 * model_variance)
    # All patients share these two errors, so the sandwich cannot see them.
    unseen = centre_variance(np.maximum(model_variance, sandwich_variance), pair, genes.background[row], fit.centring)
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
    posterior = VariancePosterior.learn(triplets, fit.method == "moderated")
    pvalue = np.full(tested.shape, np.nan)
    pvalue[tested] = posterior.pvalue(estimate[tested])
    reported = np.where(genes.reported[:, None] & fit.niche_reported, pvalue, np.nan)
    return BandwidthTest(bandwidth, np.cumsum(tested).reshape(tested.shape) - 1, posterior, estimate, reported, pvalue)


def _tail_df(fit: Fit, row: Array, bandwidth: int, niche: Array) -> Array:
    """An estimate sums a residual times a niche over the cells, so few cells leave it with the tails of both."""
    index, mean, dispersion = fit.genes.index[row], fit.genes.mean_count[row], fit.genes.dispersion[row, bandwidth]
    residual_kurtosis = 3 + 6 * dispersion + 1 / (mean * (1 + dispersion * mean))
    kurtosis = residual_kurtosis * fit.index.niche_kurtosis[index, bandwidth, niche] / fit.index.n_cells.sum(1)[index]
    return np.maximum(6 / kurtosis, MIN_TAIL_DF)
