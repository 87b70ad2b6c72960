"""Variances between units, and the tests that trust a model of them in place of the sandwich."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from spide_scverse._stats.across import squared_overlaps
from spide_scverse._stats.least_squares import (
    LeastSquares,
    UnitDesign,
    Weighted,
    gene_chunks,
    least_squares,
    matmul,
    weigh,
)

# Each step's genes, and the cap on a gene's influence in SD. The first steps need only come near, but must go far.
SCORING_STEPS = ((32, 100), (64, 4), (256, 4))
FIRST_VARIANCE, MAX_VARIANCE = 1e-3, 10


def slope_variance(
    information: Tensor, weighted_slopes: Tensor, design: UnitDesign, genes: Tensor, n_parts: int = 1
) -> Tensor:
    """The variance of each niche's slope between units, shared by these genes, with each one's influence capped.

    The parts of a spot share it too, so fewer genes will do.
    """
    variance = information.new_full(information.shape[-1:], FIRST_VARIANCE)
    free = torch.ones_like(variance, dtype=torch.bool)
    genes = genes[information.diagonal(0, -2, -1).sum((1, 2))[genes].argsort()]
    for n_genes, cap in SCORING_STEPS:
        some = genes[:: max(len(genes) // max(n_genes // n_parts, 8), 1)]
        variance = scoring_step(information, weighted_slopes, design, some, variance, free, cap)
    return variance.view(-1, n_parts).quantile(0.5, 1).repeat_interleave(n_parts)


def scoring_step(
    information: Tensor,
    weighted_slopes: Tensor,
    design: UnitDesign,
    genes: Tensor,
    variance: Tensor,
    free: Tensor,
    cap: float = 1e9,
) -> Tensor:
    """One step of Fisher scoring for the `free` variances. Uncapped, it stops where Schall's update does: at REML."""
    score, curvature = torch.zeros_like(variance), torch.zeros_like(variance).diag()
    for part in gene_chunks(len(genes), design):
        weighted = weigh(information[genes[part]], weighted_slopes[genes[part]], variance)
        fit = least_squares(weighted, design)
        expected, size, information_of_genes = rough_moments(weighted, fit)
        score += torch.minimum((fit.residual.square() - expected).sum(1), cap * size).sum(0)
        curvature += information_of_genes.sum(0)
    return after_step(variance, score, curvature, free)


def after_step(variance: Tensor, score: Tensor, curvature: Tensor, free: Tensor | bool = True) -> Tensor:
    moving = free & ((variance > 0) | (score > 0))
    curvature = curvature * torch.outer(moving, moving) + (1e-6 * (1 + curvature.diagonal().abs())).diag()
    return (variance + torch.linalg.solve_ex(curvature, score * moving)[0]).clamp(0, MAX_VARIANCE)


def predict_units(information: Tensor, weighted_slopes: Tensor, design: UnitDesign, variance: Tensor) -> Tensor:
    """Each unit's fixed and random coefficients together (genes, units, niches)."""
    parts = gene_chunks(len(information), design)
    fits = (least_squares(weigh(information[genes], weighted_slopes[genes], variance), design) for genes in parts)
    return torch.cat([fit.fitted + variance * fit.residual for fit in fits])


def satterthwaite_df(weighted: Weighted, design: UnitDesign, variance: Tensor, residual_df: float) -> Tensor:
    """The df (genes, tests) of the model's variances, were each gene to estimate its own scale and components."""
    parts, random = [], (variance > 0).nonzero()[:, 0]
    for genes in gene_chunks(len(weighted.precision), design):
        fit, precision = least_squares(weighted[genes], design), weighted.precision[genes][:, :, random]
        loading, tested = precision @ fit.whitened(), fit.root[:, design.tested]
        expected, information = _moments(precision[..., random], loading)
        gradient = (loading @ tested.mT[:, None]).square().sum(1) / tested.square().sum(-1)[:, None]
        # The overall scale is eliminated, which leaves it 1 / residual_df of its own.
        with_scale = expected[..., None]
        information -= with_scale * with_scale.mT / residual_df
        information.diagonal(0, -2, -1).add_(1e-12)
        gradient -= with_scale / residual_df
        parts.append(1 / (1 / residual_df + (gradient * torch.linalg.solve_ex(information, gradient)[0]).sum(1)))
    return torch.cat(parts)


def _moments(precision: Tensor, loading: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (genes, niches) of the squared residuals summed over units, and half their covariance.

    `loading` is the precision times the whitened design.
    """
    explained = loading @ loading.mT
    between_units = (loading.permute(0, 2, 3, 1) @ loading.transpose(1, 2)).flatten(2)
    information = (precision * (precision - 2 * explained)).sum(1) + between_units @ between_units.mT
    return (precision - explained).diagonal(0, -2, -1).sum(1), information


def rough_moments(weighted: Weighted, fit: LeastSquares) -> tuple[Tensor, Tensor, Tensor]:
    """Each unit's mean in `_moments`, the root of its information's diagonal, and that information, in niches³.

    The correlations only steer a step, so they are those that the residuals would have with nothing fitted.
    """
    own, loading = weighted.precision.diagonal(0, -2, -1), matmul(weighted.precision, fit.whitened())
    explained = vector_norm(loading, dim=-1).square_()
    size = ((own * (own - 2 * explained)).sum(1) + squared_overlaps(loading)).clamp_min_(0).sqrt_()
    unfitted = weighted.precision.square().sum(1)
    scale = size / unfitted.diagonal(0, -2, -1).clamp_min(1e-30).sqrt()
    return own - explained, size, unfitted.mul_(scale[:, None]).mul_(scale[..., None])
