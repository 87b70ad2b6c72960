"""The fit, in the order of docs/method.md.

The leakage is fitted first, by `with_leakage`. A pilot of genes then sets what the genes of an index type share.
After it, the work on a block of genes depends on its arguments alone, so it can run anywhere.
"""

from functools import partial

import numpy as np

from spide_scverse._arrays import Array, each_field, join, middle
from spide_scverse._fit.cell_fit import patient_evidence
from spide_scverse._fit.centres import centred
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.gather import BlockResult, assemble
from spide_scverse._fit.methods import estimator_for
from spide_scverse._fit.methods.estimator import PatientEvidence
from spide_scverse._fit.plan import IndexPlan
from spide_scverse._fit.pseudobulk import Totals
from spide_scverse._fit.stream import Request, Stream
from spide_scverse._model import Fit, Slopes
from spide_scverse._stats.across import to_numpy
from spide_scverse._stats.least_squares import mean_slopes


def fit_cohort(stream: Stream) -> Fit:
    plan = stream.plan
    pilots = [_pilot(number, index, stream.contexts[number]) for number, index in enumerate(plan.index)]
    with stream.progress("fit", dict(enumerate(index.fitted for index in plan.index))) as bar:
        firsts = [first for (first,) in stream.map(pilots, bar)]
        others = []
        for number, (index, first) in enumerate(zip(plan.index, firsts, strict=True)):
            genes = np.setdiff1d(index.fitted, first.totals.genes)
            others.append(Request(number, genes, partial(estimate_genes, shared=first.shared)))
        results = [[first, *rest] for first, rest in zip(firsts, stream.map(others, bar), strict=True)]
    return centred(assemble(stream, results), stream.resources.n_jobs)


def estimate_genes(context: Context, genes: Genes, shared: Shared) -> BlockResult:
    """Every contrast at every bandwidth. Where `shared` has no variances yet, its pilot sets them."""
    estimator, n_niches = estimator_for(context, shared), context.cells.n_niches
    slopes, intercepts, variances = [], [], []
    for evidence in patient_evidence(context, genes, shared):
        tested = join([estimator.test(evidence, design).estimates() for design in evidence.designs], np.stack, 1)
        slopes.append(
            Slopes(
                **vars(each_field(tested, lambda values: values[..., -n_niches:].astype(np.float32))),
                reference_slope=_reference_slopes(context, evidence),
                converged=evidence.fit.converged.cpu().numpy(),
                dispersion=to_numpy(evidence.fit.dispersion),
                working_dispersion=to_numpy(evidence.fit.working_dispersion),
                tile_variance=to_numpy(evidence.tile_variance),
            )
        )
        intercepts.append(each_field(tested, lambda values: values[:, 1:, :-n_niches].astype(np.float32)))
        variance = evidence.variance.cpu().numpy()
        variances.append(np.append(variance[0] if len(variance) > n_niches else 0, variance[-n_niches:]))
    by_bandwidth = join(slopes, lambda arrays, _: np.stack(arrays, min(arrays[0].ndim, 2)))
    return BlockResult(Totals.of(genes), by_bandwidth, intercepts[middle(intercepts)], Shared(np.stack(variances)))


def _reference_slopes(context: Context, evidence: PatientEvidence) -> Array:
    """The mean slopes in the reference arm of each contrast that has one (genes, contrasts, niches)."""
    cells, contrasts = context.cells, context.study.contrasts
    slopes = np.full((len(evidence.fit.converged), len(contrasts), cells.n_niches), np.nan, np.float32)
    for number, contrast in enumerate(contrasts):
        if contrast.is_arm_difference:
            arm = context.tensor(contrast.reference[cells.units])
            slopes[:, number] = to_numpy(mean_slopes(evidence.weighted[:, arm])[:, -cells.n_niches :])
    return slopes


def _pilot(number: int, index: IndexPlan, context: Context) -> Request[BlockResult]:
    """The pilot's block is filled up with other genes, since a wider block costs less per gene."""
    filling = np.setdiff1d(index.reported, index.pilot)[: max(context.block_size - len(index.pilot), 0)]
    first = np.union1d(index.pilot, filling)
    return Request(number, first, partial(estimate_genes, shared=Shared(pilot=first.searchsorted(index.pilot))), True)
