"""Take up a stored fit again, for what needs its counts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._cells.transfer import Transfer
from spide_scverse._fit.plan import IndexPlan, Plan, pilot_of
from spide_scverse._fit.stream import Stream
from spide_scverse._model import Fitted, Resources
from spide_scverse._run.threads import in_threads


def resume(fitted: Fitted, resources: Resources, index: Sequence[int] = (), bandwidths: Sequence[int] = ()) -> Stream:
    """A stream over these index types and bandwidths of the fit, or over all.

    Spots are one index type to a stream. Naming a type only says whose columns of the evidence are meant.
    """
    cohort, fit, numbers = fitted.cohort, fitted.fit, index or range(len(fitted.fit.index_names))
    sigmas = [fitted.settings.sigmas[number] for number in bandwidths] or fitted.settings.sigmas
    if fit.has_spots and not index:
        numbers = [0]
    plans = list(in_threads(partial(_index_plan, fitted, sigmas), numbers, resources.n_jobs))
    receives = np.isin(cohort.cell_type, fit.index.cell_type[list(numbers)]) & (fitted.depth > 0)
    # The genes may have been reordered since, and those that were not fitted renamed.
    measured = np.ones((len(fit.units), len(cohort.genes)), bool)
    totals = np.zeros((len(cohort.types), len(cohort.genes)))
    now, then = fitted.columns[fitted.columns >= 0], fit.genes.gene[fitted.columns >= 0]
    measured[:, now], totals[:, now] = fit.measured[:, then], fit.gene_totals[:, then]
    transfer = Transfer.of(cohort, receives, resources.n_jobs) if fit.leakage.by_source.any() else None
    plan = Plan(
        plans, fitted.depth, fit.type_cells, totals, fit.type_totals, measured, fit.centring, fit.leakage, transfer
    )
    return Stream(cohort, plan, replace(fitted.settings, sigmas=sigmas), resources)


def _index_plan(fitted: Fitted, sigmas: list[float], index: int) -> IndexPlan:
    """As it was planned for the fit."""
    cohort, fit, genes = fitted.cohort, fitted.fit, fitted.fit.genes
    if fit.has_spots:
        is_fitted, own = fit.type_cells.any(0)[cohort.unit], fitted.columns >= 0
    else:
        is_fitted = (cohort.cell_type == fit.index.cell_type[index]) & (fit.index.n_cells[index, cohort.unit] > 0)
        own = (genes.index == index) & (fitted.columns >= 0)
    cells = IndexCells.of(cohort, np.flatnonzero(is_fitted & (fitted.depth > 0)), fitted.depth, sigmas)
    cells, is_asked = (
        replace(cells, cell_type=int(fit.index.cell_type[index])),
        fit.index_reported[index] or fit.has_spots,
    )
    mean_count, totals, detected = values = np.zeros((3, len(cohort.genes)))
    values[:, fitted.columns[own]] = genes.mean_count[own], genes.total[own], genes.detected[own]
    if fit.has_spots:
        mean_count[:] = totals / len(cells.rows)
    reported, background = (
        np.unique(fitted.columns[own & chosen]) for chosen in (genes.reported | (not is_asked), genes.background)
    )
    pilot = pilot_of(cohort.genes, background) if len(background) else reported
    return IndexPlan(cells, mean_count, totals, detected, reported, background, pilot, bool(is_asked))
