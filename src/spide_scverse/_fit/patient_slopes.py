"""Each patient's own slope for one triplet, and the estimate without them, recomputed from the counts."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spide_scverse._cells.evidence import Evidence
from spide_scverse._fit.blocks import fit_cells
from spide_scverse._fit.cohort import Cohort, Resources, Settings
from spide_scverse._fit.context import Shared
from spide_scverse._fit.plan import Plan
from spide_scverse._fit.record import Fit
from spide_scverse._fit.scheduler import Scheduler, Task
from spide_scverse._stats.across import UnitDesign, Weighted, across_patients, mean_slopes, weigh

MIN_PRECISION = 1e-2


class Triplet(NamedTuple):
    """Positions in a `Fit`."""

    row: int
    niche: int
    contrast: int
    bandwidth: int


def patient_slopes(cohort: Cohort, plan: Plan, settings: Settings, fit: Fit, triplet: Triplet) -> pd.DataFrame:
    """A row per fitted unit, where `plan` and `settings` hold this index type and bandwidth alone."""
    row, niche, contrast, bandwidth = triplet
    index, scheduler = fit.genes.index[row], Scheduler(cohort, plan, settings, Resources())
    cells, gene = plan.index[0].cells, cohort.genes.index(fit.gene_names[fit.genes.gene[row]])
    units = cells.units
    shared = Shared(fit.index.leak_rate[index, units], fit.index.variances[index, [bandwidth]])
    ((cell_fit,),) = scheduler.map(
        [Task(0, np.array([gene]), lambda context, genes: list(fit_cells(context, genes, shared)))]
    )
    weighted, from_end = cell_fit.weighted(), niche - len(fit.niche_names)
    column = len(cell_fit.variance) + from_end
    slope, error = _own_slopes(cell_fit.evidence, cell_fit.variance, mean_slopes(weighted)[0], column)
    without = _without_each(weighted, cell_fit.designs[contrast])[:, from_end]

    typical = np.array([fit.typical(number, bandwidth)[row, niche] for number in range(len(fit.contrasts))])
    condition = np.reshape([c.design[units, -1] for c in cohort.study.contrasts], (-1, len(units))).T
    sd = fit.index.niche_sd[index, bandwidth, niche] or np.nan
    return fit.units.iloc[units].assign(
        sigma=fit.sigmas[bandwidth],
        slope=(slope.numpy() - typical[0] - (condition - condition.mean(0)) @ typical[1:]) / sd,
        se=error.numpy() / sd,
        n_cells=fit.index.n_cells[index, units],
        mean_niche=cells.niches[0].level[:, niche],
        contrast=fit.contrasts["contrast"].iloc[contrast],
        estimate_without=(without.numpy() - typical[contrast]) / sd / fit.contrasts["scale"].iloc[contrast],
    )


def _own_slopes(evidence: Evidence, variance: Tensor, mean: Tensor, niche: int) -> tuple[Tensor, Tensor]:
    """Each unit's slope on one niche and its error, while its slopes on the others vary around their means."""
    own = weigh(evidence.information, evidence.weighted_slopes, variance * (torch.arange(len(variance)) != niche))
    precision = own.precision[0, :, niche, niche]
    precision = torch.where(precision > MIN_PRECISION, precision, torch.nan)
    return mean[niche] + (own.slopes[0, :, niche] - own.precision[0, :, niche] @ mean) / precision, precision.rsqrt()


def _without_each(weighted: Weighted, design: UnitDesign) -> Tensor:
    """The estimates (units, niches) without each unit's patient."""
    estimates = []
    for patient in design.patient.unique():
        kept = (design.patient != patient)[:, None]
        without = Weighted(weighted.precision * kept[..., None], weighted.slopes * kept)
        estimates.append(across_patients(without, design).estimate[0])
    return torch.stack(estimates)[design.patient]
