"""The leakage rate κ of each unit, estimated over a block of genes."""

from dataclasses import replace

import torch
from torch import Tensor

from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.model import Block, Coefficients, Leak, by_gene, unpack
from spide_scverse._cells.solver import LEAK_RIDGE, Hessian, head_start, solve

MAX_ROUNDS = 8
SETTLED = 0.005
# A gene that Newton's method has left this far from its optimum, in twice the log-likelihood, is failing.
MAX_PENDING_GAIN_PER_CELL = 0.5


def leak_rates(block: Block, leak: Leak, histogram: Histogram, n_niches: int) -> Tensor:
    """Alternate Newton steps for the genes with scoring steps for the rates, shrunk to their common value."""
    fit = solve(block, histogram, 1, 0, head_start(block, histogram, n_niches)).coefficients
    for _ in range(MAX_ROUNDS):
        score, information, taken_up = _profile_score(replace(block, leak=leak), leak, fit, histogram.n_cells)
        rate = _shrink(leak.rate + torch.linalg.solve(information, score), 1 / information.diagonal()).clamp(0, 1)
        change, leak = rate - leak.rate, replace(leak, rate=rate.float())
        if change.abs().max() < SETTLED:
            break
        own_share = (1 - change[block.design.unit, None] * taken_up).clamp(0.1, 10)
        start = replace(fit, intercepts=fit.intercepts + own_share.log())
        fit = solve(replace(block, leak=leak), histogram, 1, 0, start).coefficients
    return leak.rate


def _profile_score(block: Block, leak: Leak, at: Coefficients, n_cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """The score (units,) and information (units, units) of the rates, less what the genes' coefficients can take up.

    Also how far each intercept (strata, genes) falls per unit of rate.
    """
    design, working = block.design, at.working()
    n_columns = len(design.columns)
    scores, weights, levers = (design.slabs.totals(n_columns, block.n_genes) for _ in range(3))
    products = scores.new_zeros((design.upper.shape[1] - n_columns, block.n_genes))
    direct = design.slabs.totals(2, block.n_genes)
    for run in block.runs():
        own, mean = block.means(run, working)
        exposure = leak.reach[run] @ leak.profile[design.unit[design.slabs.group[run]]]
        variance = (mean * working.dispersion).add_(1).mul_(mean)
        residual = (block.counts[run] - mean).div_(variance)
        own_over_variance = own / variance
        weight = own * own_over_variance
        design.project(scores, run, own * residual)
        design.project(weights, run, weight)
        design.project(levers, run, own_over_variance.mul_(exposure))
        products += design.products(run, n_columns).flatten(1) @ weight.flatten(0, 1)
        sums = residual.mul_(exposure).sum(1), exposure.square_().div_(variance).sum(1)
        design.slabs.add(direct, run, torch.stack(sums, 1))

    ridge = torch.full_like(at.slopes, LEAK_RIDGE)
    hessian = Hessian.of(weights[:, 0] + 1e-3, weights[:, 1:], by_gene(unpack(products)), ridge)

    intercepts, slopes = hessian.solve(scores[:, 0], scores[:, 1:].sum(0))
    pending = (scores[:, 0] * intercepts + (scores[:, 1:] * slopes).sum(1)).sum(0)
    sound = pending < MAX_PENDING_GAIN_PER_CELL * n_cells

    taken_up = levers[:, 0] / hessian.total
    score = direct[:, 0] - levers[:, 0] * intercepts - (levers[:, 1:] * slopes).sum(1)
    alone = design.per_unit(direct[:, 1] - levers[:, 0] * taken_up)[:, sound].sum(1)
    on_slopes = design.per_unit(levers[:, 1:] - hessian.cross * taken_up[:, None]).permute(2, 1, 0)[sound]
    shared = on_slopes.flatten(0, 1).T @ torch.linalg.solve_ex(hessian.schur[sound], on_slopes)[0].flatten(0, 1)
    return design.per_unit(score)[:, sound].sum(1), (alone + 1).diag() - shared, taken_up


def _shrink(alone: Tensor, variance: Tensor) -> Tensor:
    """Random-effects estimates of the rates, with a moment estimate of their spread."""
    spread = variance.new_zeros(())
    for _ in range(3):
        weight = 1 / (variance + spread)
        weight = weight / weight.sum()
        common = weight @ alone
        spread = (weight @ ((alone - common) ** 2 - variance)).clamp_min(0)
    return common + (alone - common) * spread / (spread + variance)
