"""The negative binomial solver: safeguarded Newton steps for a block of genes at once."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import pad

from spide_scverse._arrays import Array
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import Coefficients
from spide_scverse._cells.dispersion import MAX_DISPERSION, MIN_DISPERSION, Histogram, dispersion_step
from spide_scverse._cells.sums import Sums, accumulate

# Enough to keep the optimum finite where a stratum has no counts or a column separates them, too little to move it.
PSEUDO_COUNT = 1e-4
RIDGE = 1e-3
# Firm enough to fix a slope.
OFFSET_RIDGE = 1e9
# On the log scale. Longer steps leave the range where the quadratic model holds.
MAX_INTERCEPT_STEP = 2.0
MAX_RMS_STEP = 1.0
# No null slope among a million gets this far.
RELEASE_Z = 6.0
# As a share of the dispersion. A move this small changes errors by under 1%.
SETTLED_DISPERSION = 0.02


@dataclass(frozen=True)
class Hessian:
    """The negative Hessian of the mean's coefficients, with the intercepts eliminated."""

    total: Tensor  # (strata, genes)
    cross: Tensor  # (strata, slopes, genes)
    schur: Tensor  # (genes, slopes, slopes)

    @classmethod
    def of(cls, total: Tensor, cross: Tensor, slopes: Tensor, ridge: Tensor) -> Self:
        of_gene = cross.permute(2, 1, 0).contiguous()
        schur = slopes - (of_gene / total.T[:, None]) @ of_gene.mT
        # The second term covers float32 rounding between collinear columns.
        schur.diagonal(0, 1, 2).add_(ridge.T + 1e-6 * slopes.diagonal(0, 1, 2))
        return cls(total, cross, schur)

    def solve(self, intercept_score: Tensor, slope_score: Tensor) -> tuple[Tensor, Tensor]:
        alone = intercept_score / self.total
        slopes = torch.linalg.solve_ex(self.schur, (slope_score - (self.cross * alone[:, None]).sum(0)).T)[0].T
        return alone - (self.cross * slopes).sum(1) / self.total, slopes


@dataclass(frozen=True)
class Solution:
    coefficients: Coefficients
    converged: Tensor  # (genes,)


def solve(
    block: Block,
    histogram: Histogram,
    max_iter: int,
    tol: float,
    start: Coefficients | None = None,
    n_held: int = 0,
    offset: bool = False,
    at_start: Sums | None = None,
) -> Solution:
    """Fit each gene until a step promises less than `tol` in twice its log-likelihood, and take that step.

    The last `n_held` slopes are held near zero unless the counts clearly say otherwise. With none held, this is
    maximum likelihood. As an `offset`, log depth keeps a slope of 1.
    """
    totals, start = block.totals, start or _start(block, histogram)
    ridge = totals.new_full((block.design.n_slopes, block.n_genes), RIDGE)
    ridge[0] += OFFSET_RIDGE * offset
    solution = torch.cat([start.intercepts, start.slopes, start.dispersion[None]])
    active, converged = np.arange(block.n_genes), np.zeros(block.n_genes, bool)
    last_step, last_gain = torch.zeros_like(solution), np.zeros(block.n_genes)
    curvature, on_device = None, partial(torch.as_tensor, device=solution.device)
    for iteration in range(max_iter):
        current = solution[:, on_device(active)]
        at = _split(current, len(totals))
        # The first step changes the curvature little, so the second pass saves a third of its work and keeps it.
        known = at_start if iteration == 0 else None
        sums = known or accumulate([block], at, curvature if iteration == 1 else None)[0]
        curvature = sums.weights, sums.products
        if iteration == 0 and n_held:
            ridge[-n_held:] += _hold(*_linearise(sums, at, ridge))[-n_held:]
        score, step, damping, is_settled = _newton_step(sums, histogram, at, ridge)
        gain, along_last = (vecdot(score, direction, dim=0).cpu().numpy() for direction in (step, last_step))
        # The scores at both ends of the last step say whether it went downhill, with no likelihood to compute.
        overshot = ~(along_last >= -0.8 * last_gain - tol) | ~(gain >= 0)
        # A small dispersion can be far from its optimum, in proportion, while the likelihood barely shows it.
        converged[active] = done = ~overshot & (gain < np.where(is_settled, tol, tol / 10))
        move, share = np.where(overshot, [[-0.6], [0.4]], damping)
        step = torch.where(on_device(overshot), last_step, step)
        solution[:, on_device(active)] = current.addcmul_(step, on_device(move))
        last_step, last_gain = step.mul_(on_device(share)), share * np.where(overshot, last_gain, gain)
        if done.all():
            break
        if done.any():
            kept, active, last_gain = on_device(np.flatnonzero(~done)), active[~done], last_gain[~done]
            block, histogram = block[kept], histogram.take(~done)
            curvature = sums.weights[..., kept], sums.products[kept]
            last_step, ridge = (values[:, kept] for values in (last_step, ridge))
    return Solution(_split(solution, len(totals)), on_device(converged))


def solve_bandwidths(
    blocks: list[Block],
    histogram: Histogram,
    max_iter: int,
    tol: float,
    n_niches: int,
    hold: bool = False,
    start: Coefficients | None = None,
) -> list[Solution]:
    """Blocks that differ only in their last columns, the niches.

    They share a `start` without those, which is by default one cheap step, and the first pass from it.
    """
    blocks = [replace(block, leaked=None) for block in blocks]
    start = start or solve(replace(blocks[0], design=blocks[0].design.without(n_niches)), histogram, 1, 0).coefficients
    start = replace(start, slopes=pad(start.slopes, (0, 0, 0, n_niches)))
    return [
        solve(block, histogram, max_iter, tol, start, n_niches * hold, at_start=sums)
        for block, sums in zip(blocks, accumulate(blocks, start), strict=True)
    ]


def _split(stacked: Tensor, n_strata: int) -> Coefficients:
    return Coefficients(stacked[:n_strata], stacked[n_strata:-1], stacked[-1])


def _start(block: Block, histogram: Histogram) -> Coefficients:
    """Means in proportion to depth, and a moment estimate of the dispersion around them."""
    totals, (ones, log_depth) = block.totals, block.design.columns[:2]
    n_cells = ones if block.sizes is None else block.sizes[..., 0]
    depth = block.design.slabs.total((torch.stack([log_depth, 2 * log_depth], 1).exp_() * n_cells[:, None]).sum(2))
    slopes = totals.new_zeros((block.design.n_slopes, block.n_genes))
    slopes[0] = 1
    squared_means = (totals * (totals - 1) * depth[:, 1:] / depth[:, :1] ** 2).sum(0).clamp_min(1e-3)
    dispersion = totals.new_tensor(histogram.total(histogram.count * (histogram.count - 1))) / squared_means - 1
    return Coefficients(
        ((totals + PSEUDO_COUNT) / depth[:, :1]).log(),
        slopes,
        dispersion.clamp(10 * MIN_DISPERSION, MAX_DISPERSION / 100),
    )


def _linearise(sums: Sums, at: Coefficients, ridge: Tensor) -> tuple[Hessian, Tensor, Tensor]:
    """The penalised Hessian, and the scores of the intercepts and of the slopes."""
    intercept_score = sums.scores[:, 0] + PSEUDO_COUNT
    total = torch.maximum(sums.weights[:, 0] + PSEUDO_COUNT, intercept_score.abs() / MAX_INTERCEPT_STEP)
    hessian = Hessian.of(total, sums.weights[:, 1:], sums.products, ridge)
    # The ridge draws depth's slope to 1, and the others to 0.
    from_prior = torch.cat([at.slopes[:1] - 1, at.slopes[1:]])
    return hessian, intercept_score, sums.scores[:, 1:].sum(0) - ridge * from_prior


def _hold(hessian: Hessian, intercept_score: Tensor, slope_score: Tensor) -> Tensor:
    """A ridge (slopes, genes) that lets go of a slope as its score statistic passes RELEASE_Z.

    Evidence taken at a slope that is only noise makes a Wald test, which is liberal where cells are few. Taken at zero
    it makes a score test, which is not.
    """
    variance = torch.linalg.inv_ex(hessian.schur)[0].diagonal(0, 1, 2).T
    z_squared = hessian.solve(intercept_score, slope_score)[1].square() / variance
    return (RELEASE_Z**2 / (z_squared + 1)).square() / variance


def _newton_step(
    sums: Sums, histogram: Histogram, at: Coefficients, ridge: Tensor
) -> tuple[Tensor, Tensor, Array, Array]:
    """The score and the step, stacked as the coefficients are.

    Then for each gene the share of its step that is safe, and whether its dispersion has all but stopped moving.
    """
    hessian, intercept_score, slope_score = _linearise(sums, at, ridge)
    intercepts, slopes = hessian.solve(intercept_score, slope_score)
    mean_square = (slopes.T[:, None] @ hessian.schur @ slopes.T[..., None]).flatten() / hessian.total.sum(0)
    rms_step, dispersion, totals = (v.cpu().numpy() for v in (mean_square.sqrt_(), at.dispersion, sums.for_dispersion))
    with np.errstate(all="ignore"):
        score, step = dispersion_step(histogram, dispersion, totals)
        damping = np.minimum(MAX_RMS_STEP / rms_step, 1)
    return (
        torch.cat([intercept_score, slope_score, torch.as_tensor(score[None], device=slopes.device)]),
        torch.cat([intercepts, slopes, torch.as_tensor(step[None], device=slopes.device)]),
        damping,
        abs(step) < SETTLED_DISPERSION * dispersion,
    )
