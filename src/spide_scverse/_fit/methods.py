"""The estimators: how each reduces the cells of one bandwidth to evidence, and tests it across patients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from spide_scverse._arrays import join
from spide_scverse._cells.evidence import Evidence, Tiles, unit_evidence
from spide_scverse._cells.model import Block
from spide_scverse._cells.solver import Solution
from spide_scverse._cells.units import UnitFit, linear_units, refit_units
from spide_scverse._fit.cohort import Method
from spide_scverse._fit.context import Context, unit_design
from spide_scverse._stats.across import Contrasts, UnitDesign, Weighted, across_patients, weigh
from spide_scverse._stats.components import predict_units, residual_test, satterthwaite_df, scoring_step, slope_variance
from spide_scverse._stats.study import mixed_regressions

MAX_ROUNDS = 30
SETTLED = 1e-3
OWN_FIT_RIDGE = 1.0
MIN_PRECISION = 0.05


@dataclass(frozen=True)
class CellFit:
    """Some genes at one bandwidth. The niches are the last columns of the evidence, which is zero for a failed gene."""

    evidence: Evidence
    converged: Tensor  # (genes,)
    dispersion: Tensor  # (genes,)
    working_dispersion: Tensor  # (genes,)
    designs: list[UnitDesign]  # the pooled one first
    variance: Tensor  # between units, per column of the evidence

    def weighted(self) -> Weighted:
        return weigh(self.evidence.information, self.evidence.weighted_slopes, self.variance)


def tiled(
    context: Context, bandwidth: int, blocks: list[Block], solutions: list[Solution], variance: Tensor | None
) -> CellFit:
    """The default: one scoring step from the condition-blind fit, with a random intercept per tile."""
    cells, n_niches = context.cells, len(context.cells.niches[bandwidth].sd)
    tiles = Tiles.of(cells.tiles(bandwidth), cells.stratum, blocks[0].design)
    fits = [solution.coefficients for solution in solutions]
    evidence = join([unit_evidence(b, tiles, fit, n_niches) for b, fit in zip(blocks, fits, strict=True)], torch.cat)
    converged = _drop_failures(evidence, torch.cat([solution.converged for solution in solutions]))
    dispersion, designs = torch.cat([fit.dispersion for fit in fits]), context.unit_designs(bandwidth)
    variance = _slope_variance(evidence, designs[0], variance)
    return CellFit(evidence, converged, dispersion, torch.ones_like(dispersion), designs, variance)


def two_stage(
    context: Context, bandwidth: int, blocks: list[Block], solutions: list[Solution], variance: Tensor | None
) -> CellFit:
    """Each unit's slopes from its own cells alone, with a precision for each."""
    if context.settings.is_linear:
        fits = [linear_units(block, _normalised(context, block)) for block in blocks]
    else:
        fits = [_own_fit(context, block, solution) for block, solution in zip(blocks, solutions, strict=True)]
    fit, designs = join(fits, torch.cat), context.unit_designs(bandwidth)
    evidence = _one_at_a_time(fit, len(designs[0].tested))
    converged = _drop_failures(evidence, fit.converged)
    variance = _slope_variance(evidence, designs[0], variance)
    return CellFit(evidence, converged, fit.dispersion, fit.working_dispersion, designs, variance)


def mixed(
    context: Context, bandwidth: int, blocks: list[Block], solutions: list[Solution], variance: Tensor | None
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

    if variance is not None:
        variance = torch.cat([variance[:1], variance.new_zeros(n_nuisance), variance[1:]])
        fits = refit(fits, variance)
    else:
        variance, usable = 1e-2 * is_free.double(), torch.cat([solution.converged for solution in solutions])
        for number in range(MAX_ROUNDS):
            fit, before = join(fits, torch.cat), variance
            sound = fit[usable]
            variance = _settle(
                partial(scoring_step, sound.information, sound.weighted_slopes, designs[0], free=is_free), variance
            )
            fits = refit(fits, variance)
            usable = torch.cat([fit.converged for fit in fits])
            if number and _settled(before, variance):
                break
    fit = join(fits, torch.cat)
    evidence = Evidence(fit.information, fit.weighted_slopes, torch.zeros_like(fit.dispersion))
    converged = _drop_failures(evidence, fit.converged)
    return CellFit(evidence, converged, fit.dispersion, fit.working_dispersion, designs, variance)


ESTIMATORS = {"moderated": tiled, "sandwich": tiled, "two_stage": two_stage, "mixed": mixed}


def compare_patients(method: Method, weighted: Weighted, design: UnitDesign) -> Contrasts:
    """Weighted least squares for `two_stage`, unless patients repeat; otherwise the sandwich."""
    independent = int(design.patient.max()) + 1 == len(design.patient)
    return (residual_test if method == "two_stage" and independent else across_patients)(weighted, design)


def contrasts(context: Context, fit: CellFit, weighted: Weighted) -> list[Contrasts]:
    """Those of each design. The mixed model tests the intercept as well, ahead of the niches."""
    settings, n_cells, n_units = context.settings, len(context.cells.rows), len(context.cells.units)
    results = [compare_patients(settings.method, weighted, design) for design in fit.designs]
    if settings.method != "mixed":
        return results
    for number, (design, result) in enumerate(zip(fit.designs, results, strict=True)):
        residual_df = max(n_cells - design.matrix.shape[-1], 1)
        if settings.df_method == "satterthwaite":
            df = satterthwaite_df(weighted, design, fit.variance, residual_df)
        elif settings.random == "slope" or (settings.random == "intercept" and context.study.contrasts):
            df = torch.full_like(result.df, n_units - int(torch.linalg.matrix_rank(design.matrix[:, -1])))
        else:
            df = torch.full_like(result.df, residual_df)
        results[number] = replace(result, variance=result.model_variance, df=df)
    return results


def _slope_variance(evidence: Evidence, design: UnitDesign, known: Tensor | None) -> Tensor:
    return slope_variance(evidence.information, evidence.weighted_slopes, design) if known is None else known[1:]


def _drop_failures(evidence: Evidence, converged: Tensor) -> Tensor:
    converged = converged & (evidence.weighted_slopes.sum((1, 2)) + evidence.tile_variance).isfinite()
    failed = (~converged).nonzero()[:, 0]
    for values in (evidence.information, evidence.weighted_slopes, evidence.tile_variance):
        values[failed] = 0
    return converged


def _normalised(context: Context, block: Block) -> Tensor:
    """Log1p counts at the typical depth, unless the values are normalised already."""
    if context.is_normalised:
        return block.counts
    level = context.cells.nuisance_level[context.cells.unit, :1]
    log_size = block.design.slabs.spread(context.cells.nuisance[:, :1] + level - level.mean())
    return (block.counts / log_size.exp()).log1p_()


def _own_fit(context: Context, block: Block, solution: Solution) -> UnitFit:
    """A weak ridge keeps a unit's fit finite. Its evidence is a full step from there, without the ridge."""
    start = UnitFit.from_shared(block, solution.coefficients)
    ridge = OWN_FIT_RIDGE * torch.eye(start.coefficients.shape[-1], device=context.device)

    def target(fit: UnitFit, genes: Tensor) -> Tensor:
        pulled = fit.weighted_slopes + OWN_FIT_RIDGE * start.coefficients[genes]
        return torch.linalg.solve_ex(fit.information + ridge, pulled[..., None])[0][..., 0]

    return refit_units(block, start, target, context.settings.max_iter, context.settings.tol * len(context.cells.units))


def _one_at_a_time(fit: UnitFit, n_niches: int) -> Evidence:
    """Each niche's precision once all the other columns are absorbed, as a diagonal."""
    ridge = 1e-3 + 1e-6 * fit.information.diagonal(0, -2, -1)
    inverse = torch.linalg.inv_ex(fit.information + ridge.diag_embed())[0]
    marginal = 1 / inverse.diagonal(0, -2, -1)
    slopes = (inverse * fit.weighted_slopes[:, :, None]).sum(-1)
    precision, weighted = (
        torch.where(marginal - ridge < MIN_PRECISION, 0, values)[..., -n_niches:]
        for values in (marginal - ridge, marginal * slopes)
    )
    return Evidence(precision.diag_embed(), weighted, torch.zeros_like(fit.dispersion))


def _mixed_designs(context: Context) -> list[UnitDesign]:
    """One model, written once for each test: the intercept and the slopes follow the design; depth does not."""
    cells, n_niches = context.cells, len(context.cells.niches[0].sd)
    level, n_nuisance = cells.nuisance_level - cells.nuisance_level.mean(0), cells.nuisance.shape[1]
    common = np.zeros((len(level), 1 + n_nuisance + n_niches, n_nuisance))
    common[:, 0], common[:, 1 : 1 + n_nuisance] = level, np.eye(n_nuisance)
    designs = []
    for regression in mixed_regressions(context.study, cells.units, 1 + n_niches):
        design = unit_design(regression, context.device)
        rows = torch.cat([design.matrix[:, :1], pad(design.matrix[:, 1:], (0, 0, n_nuisance, 0))], 1)
        matrix = torch.cat([torch.as_tensor(common, device=context.device), rows], 2)
        ridge = np.pad(context.settings.ridge * (regression.niche > 0.0), (n_nuisance, 0))
        penalty = torch.as_tensor(ridge, device=context.device)
        designs.append(replace(design, matrix=matrix, tested=design.tested + n_nuisance, ridge=penalty))
    return designs


def _settled(before: Tensor, after: Tensor) -> bool:
    return bool(((after - before).abs() <= SETTLED * (after + 1e-3)).all())


def _settle(step: Callable[[Tensor], Tensor], variance: Tensor) -> Tensor:
    for _ in range(MAX_ROUNDS):
        before, variance = variance, step(variance)
        if _settled(before, variance):
            break
    return variance
