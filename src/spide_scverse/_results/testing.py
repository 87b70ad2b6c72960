"""Combine p-values over bandwidths, niches and index types, and give each tier its q-values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from spide_scverse._arrays import Array, members, stable_order
from spide_scverse._model import Fit, Options
from spide_scverse._results.one_bandwidth import BandwidthTest
from spide_scverse._run.threads import torch_threads
from spide_scverse._stats.combining import brown, cauchy, signed_statistic, squared_correlations
from spide_scverse._stats.fdr import benjamini_hochberg, hierarchical
from spide_scverse._stats.fdr_weights import fdr_weights


@dataclass(frozen=True)
class Family:
    """The tests of one tier of the hierarchy."""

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

    @cached_property
    def by_pvalue(self) -> tuple[Array, ...]:
        """The rows and the niches of the tested triplets, in order."""
        pvalue = self.triplets.pvalue
        tested = np.flatnonzero(np.isfinite(pvalue))
        return np.divmod(tested[stable_order(pvalue.ravel()[tested])], pvalue.shape[1])


def run_tests(
    fit: Fit, options: Options, n_jobs: int | None = None, bandwidths: Sequence[int] = (), known: Array | None = None
) -> list[ContrastTest]:
    """Every contrast, the pooled one first, at these bandwidths or all. `known` are the stored p-values."""

    def at_bandwidth(contrast: int, bandwidth: int) -> BandwidthTest:
        return BandwidthTest(fit, options, contrast, bandwidth, None if known is None else known[contrast, bandwidth])

    with torch_threads(n_jobs) as workers:
        chosen, contrasts = bandwidths or range(len(fit.sigmas)), range(len(fit.contrasts))
        pending = [workers.map(partial(at_bandwidth, contrast), chosen) for contrast in contrasts]
        tests = [list(one) for one in pending]
        combined = list(workers.map(_over_bandwidths, tests))
        return list(workers.map(partial(_contrast_test, fit, options, combined), contrasts, tests))


def _over_bandwidths(tests: list[BandwidthTest]) -> tuple[Array, Array]:
    """The combined p-values, and their statistics with the sign that the strongest bandwidths have."""
    pvalue = cauchy(np.stack([test.pvalue for test in tests], -1))
    return pvalue, signed_statistic(pvalue, np.nansum([np.sign(test.estimate) / test.pvalue for test in tests], 0))


def _contrast_test(
    fit: Fit, options: Options, combined: list[tuple[Array, Array]], contrast: int, tests: list[BandwidthTest]
) -> ContrastTest:
    (pvalue, own), others = combined[contrast], combined[:1] if contrast else combined[1:]
    weight = np.ones_like(pvalue)
    for niches in fit.kinds if options.weighted and options.procedure == "bh" and others else ():
        tested = np.isfinite(own) & niches
        weight[tested] = np.mean([fdr_weights(own[tested], z[tested]) for _, z in others], 0)
    return ContrastTest(contrast, tests, weight, *_families(fit, tests, pvalue, weight, options))


def _families(fit: Fit, tests: list[BandwidthTest], pvalue: Array, weight: Array, options: Options) -> list[Family]:
    if options.combine == "brown":
        combined = zip(*(_by_brown(fit, test) for test in tests), strict=True)
        by_index, by_gene = (cauchy(np.stack(tier, -1)) for tier in combined)
    else:
        by_index = cauchy(pvalue)
        by_gene = cauchy(_per_gene(fit, by_index))
    if options.procedure == "hierarchical":
        gene_q, *within = hierarchical(by_gene, _per_gene(fit, by_index), _per_gene(fit, pvalue))
        index_q, triplet_q = (qvalue[fit.genes.gene, fit.genes.index] for qvalue in within)
    else:
        gene_q, index_q = benjamini_hochberg(by_gene), benjamini_hochberg(by_index)
        weighted = (np.minimum(pvalue / weight, 1)[:, niches] for niches in fit.kinds)
        triplet_q = np.hstack([benjamini_hochberg(own.ravel()).reshape(own.shape) for own in weighted])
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
