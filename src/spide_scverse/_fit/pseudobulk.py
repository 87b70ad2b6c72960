"""Each unit's level of expression in an index type: pseudobulk counts at a common depth, less what leaked in."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from scipy.stats import poisson

from spide_scverse._arrays import Array, group_means
from spide_scverse._fit.plan import IndexPlan, Plan
from spide_scverse._model.cohort import Cohort
from spide_scverse._stats.components import slope_variance
from spide_scverse._stats.least_squares import Weighted, weigh
from spide_scverse._stats.markers import MIN_PLAUSIBLE_RATE
from spide_scverse._stats.regressions import pooled_regression, unit_design

PSEUDO_COUNT = 0.5
MIN_OWN_SHARE = 0.5


@dataclass(frozen=True)
class Pseudobulk:
    """Levels are evidence with one column."""

    weighted: Weighted
    leaked: Weighted  # the levels that a plausible error in the leakage rate would give
    variance: float  # between units

    @classmethod
    def of(cls, cohort: Cohort, plan: Plan, index: IndexPlan, leak_rate: Array, genes: Array) -> Self:
        cells = index.cells
        totals = plan.totals[cells.cell_type, cells.units]
        n_cells = plan.totalled_cells[cells.cell_type, cells.units, None]
        measured = plan.measured[cells.units]
        depth = index.unit_depth[:, None] * measured
        if cohort.is_normalised:
            level, precision, leaked = totals / n_cells, n_cells * measured, np.zeros_like(totals)
        else:
            reach = group_means(cells.unit, cells.reach) * n_cells
            exposure = np.einsum("ut,utg->ug", reach, plan.profile[cells.units])
            level, precision, leaked = _from_counts(totals * measured, depth, exposure * measured, leak_rate)

        def evidence(values: Array, some: Array) -> tuple[torch.Tensor, torch.Tensor]:
            information = torch.tensor(precision[:, some].T, dtype=torch.float64)[..., None]
            return information[..., None], information * torch.tensor(values[:, some].T)[..., None]

        design = unit_design(pooled_regression(cohort.study, cells.units))
        variance = slope_variance(*evidence(level, index.pilot), design, torch.arange(len(index.pilot)))
        return cls(weigh(*evidence(level, genes), variance), weigh(*evidence(leaked, genes), variance), variance.item())


def _from_counts(totals: Array, depth: Array, exposure: Array, rate: Array) -> tuple[Array, Array, Array]:
    """Log counts over what the gene's mean would give, so that units with few cells are not biased against others."""
    leaked = rate[:, None] * exposure
    own = depth * np.maximum((totals - leaked).sum(0), totals.sum(0) / 4 + 1e-3) / depth.sum(0).clip(1e-9)
    own = own.clip(1e-30)
    expected = own + leaked
    level = np.log((totals + PSEUDO_COUNT) / (expected + PSEUDO_COUNT)) - np.interp(expected, *_bias_of_log())
    plausible = np.maximum(rate, MIN_PLAUSIBLE_RATE)[:, None]
    return level / np.maximum(own / expected, MIN_OWN_SHARE), own**2 / expected, np.log1p(plausible * exposure / own)


@cache
def _bias_of_log() -> tuple[Array, Array]:
    """Poisson means, and how far the mean log count lies from the log of each."""
    means, counts = np.geomspace(1e-3, 200, 100)[:, None], np.arange(400)
    logs = np.log((counts + PSEUDO_COUNT) / (means + PSEUDO_COUNT))
    return means[:, 0], (poisson.pmf(counts, means) * logs).sum(1)
