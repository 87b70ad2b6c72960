"""Between patients: each unit's pseudobulk against its mean niche. The record is that of a fit, and tested alike."""

from dataclasses import replace

import numpy as np

from spide_scverse._arrays import Array, each_field, group_codes, join
from spide_scverse._cells.niche_columns import MIN_NICHE_SD, standardise
from spide_scverse._fit.centres import centred
from spide_scverse._fit.context import Shared
from spide_scverse._fit.gather import BlockResult, assemble
from spide_scverse._fit.pseudobulk import Totals, pseudobulk
from spide_scverse._fit.stream import Request, Stream
from spide_scverse._model import Fit, Slopes, Study
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.least_squares import Weighted, least_squares
from spide_scverse._stats.regressions import Regression, unit_design


def fit_composition(stream: Stream) -> Fit:
    cohort, plan, results, spreads = stream.cohort, stream.plan, [], []
    requests = [Request(number, index.fitted, Totals.of) for number, index in enumerate(plan.index)]
    with stream.progress("composition", {request.index: request.genes for request in requests}) as bar:
        sums = stream.map(requests, bar)
    for index, context, totals in zip(plan.index, stream.contexts, map(join, sums), strict=True):
        cells = index.cells
        niches, sd = zip(*(standardise(n.mean - n.mean.mean(0), MIN_NICHE_SD) for n in cells.niches), strict=True)
        slopes = _slopes(cohort.study, cells.units, pseudobulk(context, totals, index.pilot)[0], np.stack(niches))
        shared = Shared(np.zeros((len(niches), 1 + len(cohort.niches))))
        results.append([BlockResult(totals, slopes, slopes.at(slice(None), slice(1, None), 0, slice(0)), shared)])
        spreads.append({"niche_sd": np.stack(sd), "niche_range": np.ptp(np.quantile(niches, (0.1, 0.9), 1), 0)})
    fit = assemble(stream, results)
    between = {name: np.stack([spread[name] for spread in spreads]) for name in spreads[0]}
    shift = fit.index.niche_shift * (fit.index.niche_sd / between["niche_sd"].clip(MIN_NICHE_SD))[:, None]
    return centred(replace(fit, index=replace(fit.index, niche_shift=shift, **between)), stream.resources.n_jobs)


def _slopes(study: Study, units: Array, expression: Weighted, niches: Array) -> Slopes:
    """One niche at a time, since patients are too few to hold the others fixed."""
    n_genes, (n_bandwidths, _, n_niches) = len(expression.precision), niches.shape
    conditions = [contrast.design[units] for contrast in study.contrasts]
    adjusted = np.column_stack([np.ones(len(units)), study.covariates[units], *conditions[:1]])
    found, patient = [], group_codes(study.patient[units])
    reference = np.full((n_genes, len(conditions), n_bandwidths, n_niches), np.nan, np.float32)
    for number, by in enumerate([np.empty((len(units), 0)), *conditions]):
        for bandwidth, niche in np.ndindex(n_bandwidths, n_niches):
            x = niches[bandwidth, :, niche, None]
            design = unit_design(Regression(np.hstack([adjusted, x, x * by]), patient))
            found.append(across_patients(expression, design).estimates())
            if number and study.contrasts[number - 1].is_arm_difference:
                coefficients = least_squares(expression, design).coefficients
                reference[:, number - 1, bandwidth, niche] = coefficients[:, adjusted.shape[1]]
    shape, zeros = (n_genes, -1, n_bandwidths, n_niches), np.zeros((n_genes, n_bandwidths), np.float32)
    estimates = each_field(join(found, axis=1), lambda values: values.reshape(shape).astype(np.float32))
    no_cell_fit = {
        "converged": zeros == 0,
        "dispersion": zeros,
        "working_dispersion": zeros + 1,
        "tile_variance": zeros,
        "errors": np.empty((*estimates.estimate.shape, 0), np.int8),
    }
    return Slopes(**vars(estimates), reference_slope=reference, **no_cell_fit)
