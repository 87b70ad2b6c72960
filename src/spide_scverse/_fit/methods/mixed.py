"""spiDE's mixed model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from spide_scverse._arrays import join
from spide_scverse._cells.block import Block
from spide_scverse._cells.evidence import Evidence
from spide_scverse._cells.solver import Solution
from spide_scverse._cells.units import UnitFit, refit_units
from spide_scverse._fit.context import Context, Shared, unit_design
from spide_scverse._fit.methods.cell_fit import CellFit, drop_failures
from spide_scverse._stats.across import Contrasts, across_patients
from spide_scverse._stats.components import predict_units, satterthwaite_df, scoring_step
from spide_scverse._stats.least_squares import UnitDesign, Weighted
from spide_scverse._stats.study import mixed_regressions

MAX_ROUNDS = 30
SETTLED = 1e-3


def fit_blocks(
    context: Context, bandwidth: int, blocks: list[Block], solutions: list[Solution], shared: Shared
) -> CellFit:
    """Penalised quasi-likelihood, with variance components that these genes set if there are none yet."""
    settings, designs = context.settings, _mixed_designs(context)
    n_nuisance, n_niches = context.cells.nuisance.shape[1], len(context.cells.niches[bandwidth].sd)
    free = [settings.random != "none", *[False] * n_nuisance, *[settings.random == "slope"] * n_niches]
    is_free = torch.tensor(free, device=context.device)
    fits = [UnitFit.from_shared(block, one.coefficients) for block, one in zip(blocks, solutions, strict=True)]

    def refit(fits: list[UnitFit], variance: Tensor) -> list[UnitFit]:
        def target(fit: UnitFit, _: Tensor) -> Tensor:
            return predict_units(fit.information, fit.weighted_slopes, designs[0], variance)

        return [refit_units(*pair, target, settings.max_iter, settings.tol) for pair in zip(blocks, fits, strict=True)]

    if shared.variances is not None:
        variance = torch.tensor(np.insert(shared.variances[bandwidth], 1, np.zeros(n_nuisance)), device=context.device)
        fits = refit(fits, variance)
    else:
        variance, usable = 1e-2 * is_free.double(), torch.cat([solution.converged for solution in solutions])
        pilot = torch.tensor(shared.pilot, device=context.device)
        for number in range(MAX_ROUNDS):
            fit, before, sound = join(fits, torch.cat), variance, pilot[usable[pilot]]
            step = partial(scoring_step, fit.information, fit.weighted_slopes, designs[0], sound, free=is_free)
            variance = _settle(step, variance)
            fits = refit(fits, variance)
            usable = torch.cat([fit.converged for fit in fits])
            if number and _settled(before, variance):
                break
    fit = join(fits, torch.cat)
    evidence = Evidence(fit.information, fit.weighted_slopes, torch.zeros_like(fit.dispersion))
    converged = drop_failures(evidence, fit.converged)
    return CellFit(evidence, converged, fit.dispersion, fit.working_dispersion, designs, variance)


def wald_test(context: Context, fit: CellFit, weighted: Weighted, design: UnitDesign) -> Contrasts:
    """Of the intercept and then the niches, with the model's own variances.

    A random intercept has the sandwich instead: genes share its variance in the model, but not in tissue.
    """
    settings, cells, found = context.settings, context.cells, across_patients(weighted, design)
    residual_df = max(len(cells.rows) - design.n_coefficients, 1)
    if settings.df_method == "satterthwaite":
        df = satterthwaite_df(weighted, design, fit.variance, residual_df)
    elif settings.random == "slope" or (settings.random == "intercept" and context.study.contrasts):
        df = torch.full_like(found.df, len(cells.units) - int(torch.linalg.matrix_rank(design.dense[:, -1])))
    else:
        df = torch.full_like(found.df, residual_df)
    variance = found.model_variance.clone()
    if settings.random != "none":
        variance[:, 0] = found.variance[:, 0]
        df[:, 0] = found.df[:, 0] if settings.df_method == "satterthwaite" else df[:, 0]
    return replace(found, variance=variance, df=df)


def _mixed_designs(context: Context) -> list[UnitDesign]:
    """One model, written once for each test: the intercept and the slopes follow the design; depth does not."""
    cells, n_niches = context.cells, len(context.cells.niches[0].sd)
    level, n_nuisance = cells.nuisance_level - cells.nuisance_level.mean(0), cells.nuisance.shape[1]
    common = np.zeros((len(level), 1 + n_nuisance + n_niches, n_nuisance))
    common[:, 0], common[:, 1 : 1 + n_nuisance] = level, np.eye(n_nuisance)
    designs = []
    for regression in mixed_regressions(context.study, cells.units):
        design = unit_design(regression, 1 + n_niches, context.device)
        terms = design.matrix()
        rows = torch.cat([terms[:, :1], pad(terms[:, 1:], (0, 0, n_nuisance, 0))], 1)
        matrix = torch.cat([torch.as_tensor(common, device=context.device), rows], 2)
        is_slope = np.pad(np.arange(design.n_coefficients) % (1 + n_niches), (n_nuisance, 0)).clip(0, 1.0)
        ridge = torch.as_tensor(context.settings.ridge * is_slope, device=context.device)
        designs.append(replace(design.with_matrix(matrix), tested=design.tested + n_nuisance, ridge=ridge))
    return designs


def _settled(before: Tensor, after: Tensor) -> bool:
    return bool(((after - before).abs() <= SETTLED * (after + 1e-3)).all())


def _settle(step: Callable[[Tensor], Tensor], variance: Tensor) -> Tensor:
    for _ in range(MAX_ROUNDS):
        before, variance = variance, step(variance)
        if _settled(before, variance):
            break
    return variance
