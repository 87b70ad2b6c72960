"""The flat responses: how a gene's pseudobulk depends on the condition in each index type and in all together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from spide_scverse._arrays import Array, each_field, join
from spide_scverse._fit.centres import centre
from spide_scverse._fit.context import Context
from spide_scverse._model import MAX_LEAKED_SHARE, MAX_MODEL_VARIANCE, Estimates, GeneFits
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.least_squares import Weighted
from spide_scverse._stats.regressions import condition_regression, unit_design


@dataclass(frozen=True)
class IndexResponses:
    """The flat responses of some genes in one index type."""

    genes: Array
    n_cells: int
    responses: Estimates
    errors: Array  # (genes, contrasts - 1, the study's patients): each one's part in the error

    @classmethod
    def of(cls, context: Context, genes: Array, expression: Weighted) -> Self:
        study, units = context.study, context.cells.units
        found = [Estimates(*np.empty((len(fields(Estimates)), len(genes), 0)))]
        errors = np.zeros((len(genes), len(study.contrasts), study.patient.max() + 1), np.float32)
        for number, contrast in enumerate(study.contrasts):
            design = unit_design(condition_regression(study, contrast, units, np.zeros((len(units), 1)))[0])
            tested = across_patients(expression, design)
            found.append(tested.estimates())
            errors[:, number, np.unique(study.patient[units])] = tested.errors[:, 0]
        return cls(genes, len(context.cells.rows), join(found, axis=1), errors)

    def finished(self, genes: GeneFits, fade: Array, min_df: int) -> Self:
        """Centred, and NaN where there is no test."""
        found, has_own = self.responses, genes.leaked_share[:, None] <= MAX_LEAKED_SHARE
        is_tested = (found.df >= min_df) & (found.model_variance > 0) & (found.model_variance < MAX_MODEL_VARIANCE)
        found = each_field(found, lambda values: np.where(is_tested & has_own, values, np.nan).astype(np.float32))
        centre(found, np.maximum(found.model_variance, found.variance), genes.background, genes.leaked_share, fade)
        return replace(self, responses=found)


def overall_responses(types: Sequence[IndexResponses], n_genes: int) -> Estimates:
    """Each gene's mean response over the types that test it, weighted by their cells.

    A patient's errors are summed over the types before they are squared, since the types share the patient.
    """
    weights = [one.n_cells * np.isfinite(one.responses.estimate) for one in types]

    def total(values: Iterable[Array]) -> Array:
        weighted = [(np.nan_to_num(own).T * weight.T).T for own, weight in zip(values, weights, strict=True)]
        sums = np.zeros((n_genes, *weighted[0].shape[1:]))
        for one, own in zip(types, weighted, strict=True):
            sums[one.genes] += own
        return sums

    n_cells, found = total(map(np.ones_like, weights)), [one.responses for one in types]
    n_cells[n_cells == 0] = np.nan
    overall = Estimates(
        estimate=total(one.estimate for one in found) / n_cells,
        model_variance=total(one.model_variance * w for one, w in zip(found, weights, strict=True)) / n_cells**2,
        variance=(total(one.errors for one in types) ** 2).sum(-1) / n_cells**2,
        df=total(one.df for one in found) / n_cells,
        correction=total(one.correction for one in found) / n_cells,
        correction_variance=(total(one.correction_variance**0.5 for one in found) / n_cells) ** 2,
    )
    return each_field(overall, lambda values: values.astype(np.float32))
