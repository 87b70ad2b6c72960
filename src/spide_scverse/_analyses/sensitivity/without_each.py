"""The needed rows without each patient. The cells are fitted once, and each patient's evidence is set aside in turn."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial

import numpy as np

from spide_scverse._analyses.sensitivity.called import Needed
from spide_scverse._analyses.sensitivity.retest import only_rows
from spide_scverse._arrays import Array, members
from spide_scverse._fit.cell_fit import patient_evidence
from spide_scverse._fit.centres import centred
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.groups import niche_groups
from spide_scverse._fit.methods import estimator_for
from spide_scverse._fit.parts import parts_of
from spide_scverse._fit.stream import Request, Stream
from spide_scverse._model import Estimates, Fit, Fitted

# More patients are left out a few at a time, or the cost would grow with the square of their number.
MAX_FOLDS = 50
NAMES = [field.name for field in fields(Estimates)]

# By contrast, bandwidth and the group's first niche: (genes, niches, parts, folds, the fields of `Estimates`).
type Found = dict[tuple[int, int, int], Array]


def without_each(fitted: Fitted, stream: Stream, needed: Needed) -> Iterator[tuple[str, Fit]]:
    """Who is left out, and the record of the needed rows without them. The stream has those rows' index types."""
    fit, study = fitted.fit, fitted.cohort.study
    fold, index, gene = study.patient % MAX_FOLDS, fit.genes.index[needed.rows], fitted.columns[needed.rows]
    rows_by_request = [np.arange(len(gene))] if fit.has_spots else [rows for rows in members(index) if len(rows)]
    requests = []
    for number, rows in enumerate(rows_by_request):
        shared, tests = Shared(fit.index.variances[index[rows[0]]]), needed.tests[index[rows[0]]]
        requests.append(Request(number, np.unique(gene[rows]), partial(_work, shared, tests, fold)))
    with stream.progress("without each patient", {request.index: request.genes for request in requests}) as bar:
        results = stream.map(requests, bar)
    joined = [{at: np.concatenate([block[at] for block in blocks]) for at in blocks[0]} for blocks in results]
    part = parts_of(fit.gene_totals)[fit.index.cell_type[index], fit.genes.gene[needed.rows]] * fit.has_spots

    for number, units in enumerate(members(fold)):
        other = only_rows(fit, needed.rows, needed.is_typical)
        values = np.full((*other.genes.estimate.shape, len(NAMES)), np.nan, np.float32)
        for rows, request, found in zip(rows_by_request, requests, joined, strict=True):
            for (contrast, bandwidth, first), of_group in found.items():
                own = of_group[request.genes.searchsorted(gene[rows]), :, part[rows], number]
                values[rows, contrast, bandwidth, first : first + own.shape[1]] = own
        other = replace(other, genes=replace(other.genes, **dict(zip(NAMES, np.moveaxis(values, -1, 0), strict=True))))
        names = ", ".join(study.units["sample"].iloc[units].unique())
        yield names, centred(other, stream.resources.n_jobs, fitted.settings.leakage)


def _work(shared: Shared, tests: Array, fold: Array, context: Context, genes: Genes) -> Found:
    kept, found = context.tensor(fold[context.cells.units] != np.arange(fold.max() + 1)[:, None]), {}
    for group in niche_groups(context):
        wanted, own = tests[..., group.niches].any(-1), group.part_of(shared)
        if not wanted.any():
            continue
        estimator, shape = estimator_for(group.context, own), (len(genes.positions), -1, context.n_parts)
        for bandwidth, evidence in zip(group.fitted, patient_evidence(group.context, genes, own), strict=True):
            for contrast in np.flatnonzero(wanted[:, bandwidth]).tolist():
                by_fold = []
                for is_kept in kept[..., None]:
                    without = replace(
                        evidence,
                        information=evidence.information * is_kept[..., None],
                        weighted_slopes=evidence.weighted_slopes * is_kept,
                        correction=evidence.correction * is_kept,
                    )
                    estimates = vars(estimator.test(without, evidence.designs[contrast]).estimates()).values()
                    last = [values[:, -group.context.n_tests :].reshape(shape) for values in estimates]
                    by_fold.append(np.stack(last, -1, dtype=np.float32))
                found[contrast, bandwidth, group.niches.start] = np.stack(by_fold, -2)
    return found
