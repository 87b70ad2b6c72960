"""Fit the needed rows again under another design."""

from dataclasses import replace

import numpy as np

from spide_scverse._analyses.sensitivity.called import Needed, rows_of
from spide_scverse._arrays import Array, per_group
from spide_scverse._fit.driver import fit_cohort, plan_fit
from spide_scverse._fit.stream import Stream
from spide_scverse._model import Cohort, Fit, Fitted


def refitted(fitted: Fitted, stream: Stream, needed: Needed, cohort: Cohort) -> tuple[Fit, Array]:
    """The record for a cohort with other strata or covariates, and where each needed row is in it, or -1.

    What leaks between cells does not depend on the design, so the fit's rates and its stream's transfer are kept.
    """
    fit, settings = fitted.fit, fitted.settings
    cell_type, gene = fit.index.cell_type[fit.genes.index[needed.rows]], fitted.columns[needed.rows]
    types, genes = [cohort.types[k] for k in np.unique(cell_type)], [cohort.genes[g] for g in np.unique(gene)]
    plan = plan_fit(cohort, replace(settings, index=types, genes=genes, leakage=False), stream.resources.n_jobs)
    narrowed = []
    for index in plan.index:
        own = np.isin(gene, index.reported) & ((cell_type == index.cells.cell_type) | fit.has_spots)
        if own.any():
            reported, typical = np.unique(gene[own]), np.unique(gene[own & needed.is_typical])
            pilot = typical if len(typical) else reported
            narrowed.append(replace(index, reported=reported, background=typical, pilot=pilot))
    if not narrowed:
        return fit, np.full(len(gene), -1)
    plan = replace(plan, index=narrowed, transfer=stream.plan.transfer)
    if plan.transfer is not None:
        former = per_group(cohort.unit[cohort.unit >= 0], fitted.cohort.unit[cohort.unit >= 0])
        plan = replace(plan, leakage=replace(fit.leakage, by_unit=fit.leakage.by_unit[former]))
    other = fit_cohort(Stream(cohort, plan, settings, stream.resources))
    return other, rows_of(other, cell_type, gene)
