"""Each patient's own slope for one triplet, recomputed from the counts."""

import numpy as np
import pandas as pd
import torch

from spide_scverse._fit.blocks import fit_cells
from spide_scverse._fit.cohort import Cohort, Resources, Settings
from spide_scverse._fit.plan import Plan
from spide_scverse._fit.record import Fit
from spide_scverse._fit.scheduler import Task, make_context, read_genes
from spide_scverse._stats.across import mean_slopes, weigh


def patient_slopes(
    cohort: Cohort, plan: Plan, settings: Settings, fit: Fit, index: int, gene: int, niche: int, bandwidth: int
) -> pd.DataFrame:
    """A row per fitted unit, where `plan` and `settings` hold this index type and bandwidth alone."""
    context = make_context(cohort, plan.index[0], settings, Resources())
    units = context.cells.units
    (genes,) = read_genes(cohort, plan, [Task(0, np.array([gene]))])
    evidence = next(fit_cells(context, genes, fit.index.leak_rate[index, units])).evidence
    variance = torch.tensor(fit.index.slope_variance[index, bandwidth])
    mean = mean_slopes(weigh(evidence.information, evidence.weighted_slopes, variance))[0]

    # The unit's slopes on the other niches vary around their means; the slope on this niche is its own.
    variance[niche] = 0
    own = weigh(evidence.information, evidence.weighted_slopes, variance)
    precision = own.precision[0, :, niche, niche]
    precision = torch.where(precision > 1e-2, precision, torch.nan)
    slope = mean[niche] + (own.slopes[0, :, niche] - own.precision[0, :, niche] @ mean) / precision

    centre = fit.centre[index, :, bandwidth, niche]
    condition = np.reshape([c.design[units, -1] for c in cohort.study.contrasts], (-1, len(units))).T
    typical = centre[0] + (condition - condition.mean(0)) @ centre[1:]
    sd = fit.index.niche_sd[index, bandwidth, niche] or np.nan
    return fit.units.iloc[units].assign(
        sigma=fit.sigmas[bandwidth],
        slope=(slope.numpy() - typical) / sd,
        se=precision.rsqrt().numpy() / sd,
        n_cells=fit.index.n_cells[index, units],
        mean_niche=context.cells.niches[0].level[:, niche],
    )
