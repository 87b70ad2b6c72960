"""The leakage rate κ of each unit, estimated over a block of genes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spide_scverse._arrays import Array, shares
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import Coefficients
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.packed import unpack
from spide_scverse._cells.solver import LEAK_RIDGE, Hessian, solve

MAX_ROUNDS = 8
SETTLED = 0.005
# A gene that Newton's method has left this far from its optimum, in twice the log-likelihood, is failing.
MAX_PENDING_GAIN_PER_CELL = 0.5


def leak_rates(blocks: list[Block], histograms: list[Histogram]) -> Tensor:
    """Alternate Newton steps for the genes with scoring steps for the rates, shrunk to their common value.

    The blocks hold different genes of the same cells, and their leakage starts at a rate of zero.
    """
    design, last = blocks[0].design, 0.0
    rate = blocks[0].totals.new_zeros(design.n_units)

    def step(block: Block, histogram: Histogram, start: Coefficients | None) -> tuple[Any, ...]:
        assert block.leak is not None
        block = replace(block, leak=replace(block.leak, rate=rate.float()))
        fit = solve(block if start else replace(block, leak=None), histogram, 1, 0, start).coefficients
        return fit, *_profile_score(block, fit, histogram.n_cells)

    starts: list[Coefficients | None] = [None] * len(blocks)
    for _ in range(MAX_ROUNDS):
        fits, scores, informations, taken_up = zip(*map(step, blocks, histograms, starts), strict=True)
        information = torch.stack(informations).sum(0) + torch.ones_like(rate).diag()
        alone = torch.stack([rate + torch.linalg.solve(information, sum(scores)), 1 / information.diagonal()])
        before, rate = rate, alone.new_tensor(_shrink(*alone.cpu().numpy()).clip(0, 1))
        size = float((rate - before).abs().max())
        # Steps shrink by a steady factor, so two of them tell the sum of those to come.
        if size < SETTLED or size**2 < SETTLED / 2 * (last - size):
            break
        last, change = size, (rate - before)[design.unit, None]
        starts = [
            replace(fit, intercepts=fit.intercepts + (1 - change * fall).clamp(0.1, 10).log())
            for fit, fall in zip(fits, taken_up, strict=True)
        ]
    return rate.float()


def _profile_score(block: Block, at: Coefficients, n_cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """The score (units,) and information (units, units) of the rates, less what the genes' coefficients can take up.

    Also how far each intercept (strata, genes) falls per unit of rate.
    """
    design, dispersion, pairs = block.design, at.dispersion.float(), block.design.slope_pairs
    projected = at.slopes.new_zeros((3, design.slabs.n_groups, len(design.columns), block.n_genes))
    products, direct = at.slopes.new_zeros((pairs.shape[1], block.n_genes)), design.slabs.zeros(2, block.n_genes)
    one, scratch = dispersion.new_ones(()), block.scratch(6, lambda six: (*six.chunk(2), *six[:4]))
    parts = block.means(at), block.leak_factors(one.expand(design.n_units)), block.products(pairs), scratch
    for (run, own, mean), factors, columns, views in zip(*parts, strict=True):
        terms, weighted, by_own, residual, by_rate, weight = views
        # The mean's derivative by its own logarithm, the residual, and the derivative by the rate, all in SD.
        by_own.copy_(own)
        residual.copy_(run.counts).sub_(mean)
        torch.bmm(*factors, out=by_rate)
        terms *= torch.addcmul(one, mean, dispersion, out=weight).mul_(mean).rsqrt_()
        run.project(projected, torch.mul(terms, by_own, out=weighted))
        products += columns @ weight.flatten(0, 1)
        run.add(direct, torch.mul(terms[1:], by_rate, out=weighted[1:]).sum(2).transpose(0, 1))

    weights, scores, levers = projected
    ridge = torch.full_like(at.slopes, LEAK_RIDGE)
    hessian = Hessian.of(weights[:, 0] + 1e-3, weights[:, 1:], unpack(products), ridge)

    intercepts, slopes = hessian.solve(scores[:, 0], scores[:, 1:].sum(0))
    pending = (scores[:, 0] * intercepts + (scores[:, 1:] * slopes).sum(1)).sum(0)
    sound = pending < MAX_PENDING_GAIN_PER_CELL * n_cells

    taken_up = levers[:, 0] / hessian.total
    score = direct[:, 0] - levers[:, 0] * intercepts - (levers[:, 1:] * slopes).sum(1)
    alone = design.per_unit(direct[:, 1] - levers[:, 0] * taken_up)[:, sound].sum(1)
    on_slopes = design.per_unit(levers[:, 1:] - hessian.cross * taken_up[:, None]).permute(2, 1, 0)[sound]
    shared = on_slopes.flatten(0, 1).T @ torch.linalg.solve_ex(hessian.schur[sound], on_slopes)[0].flatten(0, 1)
    return design.per_unit(score)[:, sound].sum(1), alone.diag() - shared, taken_up


def _shrink(alone: Array, variance: Array) -> Array:
    """Random-effects estimates of the rates, with a moment estimate of their spread."""
    spread = 0.0
    for _ in range(3):
        weight = shares(1 / (variance + spread))
        common = weight @ alone
        spread = max(weight @ ((alone - common) ** 2 - variance), 0)
    return common + (alone - common) * spread / (spread + variance)
