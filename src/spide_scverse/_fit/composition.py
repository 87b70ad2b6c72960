"""Between patients: each unit's level against its mean niche. The record is that of a fit, and tested alike."""

from dataclasses import replace

import numpy as np
import torch

from spide_scverse._arrays import Array, group_codes, group_means
from spide_scverse._fit.blocks import Estimates, estimate_leak_rates
from spide_scverse._fit.centres import centred
from spide_scverse._fit.cohort import Cohort, Resources, Settings
from spide_scverse._fit.context import Shared, unit_design
from spide_scverse._fit.gather import IndexResult, assemble
from spide_scverse._fit.index_cells import MIN_NICHE_SD, IndexCells, standardise
from spide_scverse._fit.levels import Levels
from spide_scverse._fit.plan import Plan
from spide_scverse._fit.record import Fit
from spide_scverse._fit.scheduler import Scheduler, Task
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.least_squares import Weighted, least_squares
from spide_scverse._stats.study import Regression, Study


def run_composition(cohort: Cohort, plan: Plan, settings: Settings, resources: Resources) -> Fit:
    tasks = [Task(number, index.leak_genes, estimate_leak_rates) for number, index in enumerate(plan.index)]
    scheduler, results, spreads = Scheduler(cohort, plan, settings, resources), [], []
    with scheduler.progress("composition", [task.genes for task in tasks]) as bar:
        leak_rates = list(scheduler.map(tasks, bar))
    for index, leak_rate in zip(plan.index, leak_rates, strict=True):
        cells, genes = index.cells, index.fitted
        niches, sd = zip(*(standardise(n.level - n.level.mean(0), MIN_NICHE_SD) for n in cells.niches), strict=True)
        levels = Levels.of(cohort, plan, index, leak_rate, genes)
        estimates = _estimates(cohort.study, cells.units, levels.weighted, np.stack(niches))
        shared = Shared(leak_rate, np.zeros((len(niches), 1 + len(cohort.niches))))
        results.append(IndexResult.of(cohort, index, settings.method, shared, levels, genes, estimates))
        spreads.append(_spread(cells, np.stack(niches), np.stack(sd)))
    fit = assemble(cohort, plan, settings, results)
    between = {name: np.stack([spread[name] for spread in spreads]) for name in spreads[0]}
    shift = fit.index.niche_shift * (fit.index.niche_sd / between["niche_sd"].clip(MIN_NICHE_SD))[:, None]
    return centred(replace(fit, index=replace(fit.index, niche_shift=shift, **between)), resources.n_jobs)


def _spread(cells: IndexCells, niches: Array, sd: Array) -> dict[str, Array]:
    """The fields of `IndexFits` that describe the niches (bandwidths, units, niches), between units."""
    return {
        "niche_sd": sd,
        "niche_range": np.ptp(np.quantile(niches, (0.1, 0.9), 1), 0),
        "reach_slopes": group_means(cells.unit, cells.reach).T @ niches / len(cells.units),
    }


def _estimates(study: Study, units: Array, levels: Weighted, niches: Array) -> Estimates:
    """One niche at a time, since patients are too few to hold the others fixed."""
    n_genes, (n_bandwidths, _, n_niches) = len(levels.slopes), niches.shape
    values = np.full((5, n_genes, 1 + len(study.contrasts), n_bandwidths, n_niches), np.nan, np.float32)
    conditions = [contrast.design[units] for contrast in study.contrasts]
    adjusted = np.column_stack([np.ones(len(units)), study.covariates[units], *conditions[:1]])
    patient = group_codes(study.patient[units])
    for bandwidth, niche in np.ndindex(n_bandwidths, n_niches):
        x = niches[bandwidth, :, niche, None]
        for number, by in enumerate([np.empty((len(units), 0)), *conditions]):
            columns = np.hstack([adjusted, x, x * by])
            design = unit_design(Regression(columns, patient))
            found, at = across_patients(levels, design), (slice(None), number, bandwidth, niche)
            values[:4, *at] = torch.stack([found.estimate, found.model_variance, found.variance, found.df])[..., 0]
            if number and study.contrasts[number - 1].is_arm_difference:
                values[4, *at] = least_squares(levels, design).coefficients[:, adjusted.shape[1]]
    zeros = np.zeros((n_genes, n_bandwidths), np.float32)
    estimate, model_variance, variance, df, reference = values
    return Estimates(
        zeros == 0, zeros, zeros + 1, zeros, estimate, model_variance, variance, df, reference[:, 1:], df[..., :0]
    )
