"""The leakage rate κ of each unit, estimated over a block of genes."""

from dataclasses import replace

import torch
from torch import Tensor

from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.model import Block, Coefficients, Leak
from spide_scverse._cells.solver import LEAK_RIDGE, Hessian, solve

ROUNDS = 4
FIRST_PASSES = 3
# A gene that Newton's method has left this far from its optimum, in twice the log-likelihood, is failing.
MAX_PENDING_GAIN_PER_CELL = 0.5


def leak_rates(block: Block, leak: Leak, histogram: Histogram) -> Tensor:
    """Alternate Newton steps for the genes with scoring steps for the rates, shrunk to their common value."""
    rate, coefficients = leak.rate, None
    for _ in range(ROUNDS):
        leak = replace(leak, rate=rate)
        block = replace(block, leak=leak)
        coefficients = solve(block, histogram, 1 if coefficients else FIRST_PASSES, 0, coefficients).coefficients
        score, information = _profile_score(block, leak, coefficients, histogram.n_cells)
        rate = _shrink(rate + score / information, 1 / information).clamp(0, 1).float()
        if not rate.any():
            break
    return rate


def _profile_score(block: Block, leak: Leak, at: Coefficients, n_cells: int) -> tuple[Tensor, Tensor]:
    """Each unit's score and information for its rate, less what the genes' coefficients can take up."""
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
    hessian = Hessian.of(weights[:, 0] + 1e-3, weights[:, 1:], design.unpack(products.T), ridge)

    def taken_up(target: Tensor, by: Tensor) -> Tensor:
        intercepts, slopes = hessian.solve(by[:, 0], by[:, 1:].sum(0))
        return target[:, 0] * intercepts + (target[:, 1:] * slopes).sum(1)

    sound = taken_up(scores, scores).sum(0) < MAX_PENDING_GAIN_PER_CELL * n_cells
    profiled = direct - torch.stack([taken_up(levers, scores), taken_up(levers, levers)], 1)
    score, information = design.per_unit(profiled[..., sound & profiled.sum((0, 1)).isfinite()].sum(-1)).T
    return score, information.clamp_min(1)


def _shrink(alone: Tensor, variance: Tensor) -> Tensor:
    """Random-effects estimates of the rates, with a moment estimate of their spread."""
    spread = variance.new_zeros(())
    for _ in range(3):
        weight = 1 / (variance + spread)
        weight = weight / weight.sum()
        common = weight @ alone
        spread = (weight @ ((alone - common) ** 2 - variance)).clamp_min(0)
    return common + (alone - common) * spread / (spread + variance)
