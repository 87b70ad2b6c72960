"""The flat responses: how a gene's level depends on the condition in each index type, and in all of them together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spide_scverse._arrays import Array, join
from spide_scverse._fit.cohort import Method
from spide_scverse._fit.context import unit_design
from spide_scverse._fit.index_cells import IndexCells
from spide_scverse._fit.levels import Levels
from spide_scverse._fit.record import MAX_MODEL_VARIANCE, MIN_DF, Responses
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.centring import typical
from spide_scverse._stats.least_squares import least_squares
from spide_scverse._stats.study import Study, condition_regression


@dataclass(frozen=True)
class IndexResponses:
    """Those of one index type."""

    genes: Array
    n_cells: int
    responses: Responses
    errors: Array  # (genes, contrasts - 1, the study's patients): each one's part in the error

    @classmethod
    def of(cls, study: Study, cells: IndexCells, genes: Array, levels: Levels) -> Self:
        """As the levels of these genes give them."""
        units = cells.units
        values = np.empty((5, len(genes), len(study.contrasts)))
        errors = np.zeros((*values.shape[1:], study.patient.max() + 1), np.float32)
        for number, contrast in enumerate(study.contrasts):
            design = unit_design(condition_regression(study, contrast, units, np.zeros((len(units), 1)))[0])
            found = across_patients(levels.weighted, design)
            leaked = least_squares(levels.leaked, design).coefficients[:, -1:].numpy()
            values[..., number] = np.stack([found.estimate, found.model_variance, found.variance, found.df, leaked])[
                ..., 0
            ]
            errors[:, number, np.unique(study.patient[units])] = found.errors[:, 0]
        return cls(genes, len(cells.rows), Responses(*values), errors)

    def finished(self, background_genes: Array, fade: Array, method: Method, mixed: Array) -> Self:
        """Centred, and NaN where there is no test. A `mixed` model has its own estimates, variances and df."""
        values = np.array(list(vars(self.responses).values()))
        if method == "mixed":
            values[:4] = np.moveaxis(mixed, -1, 0)
        estimate, model_variance, variance, df, leaked = values
        values[:, ~((df >= MIN_DF[method]) & (model_variance > 0) & (model_variance < MAX_MODEL_VARIANCE))] = np.nan
        background = np.isin(self.genes, background_genes)
        both, noise = np.stack([estimate, leaked], 1), np.maximum(model_variance, variance)[:, None].repeat(2, 1)
        values[[0, -1]] -= typical(both[background], noise[background], fade)[:, None]
        return replace(self, responses=Responses(*values.astype(np.float32)))


def celltype_responses(types: Sequence[IndexResponses]) -> Responses:
    return join([one.responses for one in types])


def overall_responses(types: Sequence[IndexResponses], n_genes: int) -> Responses:
    """Each gene's mean response over the types that test it, weighted by their cells.

    A patient's errors are summed over the types before they are squared, since the types share the patient.
    """
    shape = n_genes, *types[0].errors.shape[1:]
    total, sums, errors = np.zeros(shape[:2]), np.zeros((4, *shape[:2])), np.zeros(shape)
    for one in types:
        found = one.responses
        weight = one.n_cells * np.isfinite(found.estimate)
        total[one.genes] += weight
        terms = found.estimate, weight * found.model_variance, found.df, found.leaked
        sums[:, one.genes] += np.nan_to_num(terms) * weight
        errors[one.genes] += np.nan_to_num(one.errors) * weight[..., None]
    total[total == 0] = np.nan
    estimate, model_variance, df, leaked = sums / total
    values = estimate, model_variance / total, (errors**2).sum(-1) / total**2, df, leaked
    return Responses(*np.array(values, np.float32))
