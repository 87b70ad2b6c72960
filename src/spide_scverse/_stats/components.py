"""Variances between units, and the tests that trust a model of them in place of the sandwich."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spide_scverse._stats.across import (
    Contrasts,
    LeastSquares,
    UnitDesign,
    Weighted,
    across_patients,
    gene_chunks,
    least_squares,
    weigh,
)

# Each step's genes, and the cap on a gene's influence in SD. The first steps need only come near, but must go far.
SCORING_STEPS = ((32, 100), (64, 4), (256, 4))
MAX_VARIANCE = 10


@dataclass(frozen=True)
class _Moments:
    """The mean of the squared residuals, and half their covariance, summed over units."""

    expected: Tensor  # (genes, niches)
    information: Tensor  # (genes, niches, niches)


def slope_variance(information: Tensor, weighted_slopes: Tensor, design: UnitDesign) -> Tensor:
    """The variance of each niche's slope between units, shared by the genes, with each gene's influence capped."""
    variance = information.new_full(information.shape[-1:], 1e-3)
    free = torch.ones_like(variance, dtype=torch.bool)
    by_information = information.diagonal(0, -2, -1).sum((1, 2)).argsort()
    for n_genes, cap in SCORING_STEPS:
        genes = by_information[:: max(len(information) // n_genes, 1)]
        variance = scoring_step(information[genes], weighted_slopes[genes], design, variance, free, cap)
    return variance


def scoring_step(
    information: Tensor, weighted_slopes: Tensor, design: UnitDesign, variance: Tensor, free: Tensor, cap: float = 1e9
) -> Tensor:
    """One step of Fisher scoring for the `free` variances. Uncapped, it stops where Schall's update does: at REML."""
    score, curvature = torch.zeros_like(variance), torch.zeros_like(variance).diag()
    for genes in gene_chunks(information, design):
        weighted = weigh(information[genes], weighted_slopes[genes], variance)
        fit = least_squares(weighted, design)
        moments = _moments(weighted, fit)
        size = moments.information.diagonal(0, -2, -1).clamp_min(0).sqrt()
        score += torch.minimum(fit.residual.square().sum(1) - moments.expected, cap * size).sum(0)
        curvature += moments.information.sum(0)
    moving = free & ((variance > 0) | (score > 0))
    curvature = curvature * torch.outer(moving, moving) + (1e-6 * (1 + curvature.diagonal().abs())).diag()
    return (variance + torch.linalg.solve_ex(curvature, score * moving)[0]).clamp(0, MAX_VARIANCE)


def predict_units(information: Tensor, weighted_slopes: Tensor, design: UnitDesign, variance: Tensor) -> Tensor:
    """Each unit's fixed and random coefficients together (genes, units, niches)."""
    predictions = []
    for genes in gene_chunks(information, design):
        fit = least_squares(weigh(information[genes], weighted_slopes[genes], variance), design)
        fixed = fit.coefficients @ design.matrix.flatten(0, 1).T
        predictions.append(fixed.view_as(fit.residual) + variance * fit.residual)
    return torch.cat(predictions)


def satterthwaite_df(weighted: Weighted, design: UnitDesign, variance: Tensor, residual_df: float) -> Tensor:
    """The df (genes, tests) of the model's variances, were each gene to estimate its own scale and components."""
    parts, random = [], (variance > 0).nonzero()[:, 0]
    for genes in gene_chunks(weighted.precision, design):
        fit = least_squares(weighted[genes], design)
        moments = _moments(weighted[genes], fit)
        model = fit.inverse.diagonal(0, -2, -1)[:, design.tested]
        gradient = (fit.weighted_design[:, :, random] @ fit.inverse[:, None, :, design.tested]).square().sum(1)
        # The overall scale is eliminated, which leaves it 1 / residual_df of its own.
        with_scale = moments.expected[:, random, None]
        information = moments.information[:, random][..., random] - with_scale * with_scale.mT / residual_df
        information.diagonal(0, -2, -1).add_(1e-12)
        gradient = gradient / model[:, None] - with_scale / residual_df
        parts.append(1 / (1 / residual_df + (gradient * torch.linalg.solve_ex(information, gradient)[0]).sum(1)))
    return torch.cat(parts)


def residual_test(weighted: Weighted, design: UnitDesign) -> Contrasts:
    """For diagonal precisions: weighted least squares per niche, with the variance scaled by its residuals."""
    fits = (least_squares(weighted[genes], design) for genes in gene_chunks(weighted.precision, design))
    parts = [(fit.residual, ((fit.weighted_design @ fit.inverse[:, None]) * fit.matrix).sum((1, 3))) for fit in fits]
    residual, n_fitted = (torch.cat(values) for values in zip(*parts, strict=True))
    precision = weighted.precision.diagonal(0, -2, -1)
    df = ((precision > 0).sum(1) - n_fitted).round()
    scale = (residual.square() / precision.clamp_min(1e-30)).sum(1) / df
    contrasts = across_patients(weighted, design)
    return replace(contrasts, variance=contrasts.model_variance * scale, df=df)


def _moments(weighted: Weighted, fit: LeastSquares) -> _Moments:
    projected = (fit.weighted_design.flatten(1, 2) @ fit.inverse).view_as(fit.weighted_design)
    explained = projected @ fit.weighted_design.mT
    between_units = projected.permute(0, 2, 3, 1) @ fit.weighted_design.transpose(1, 2)
    information = (weighted.precision * (weighted.precision - 2 * explained)).sum(1)
    information += between_units.flatten(2) @ between_units.mT.flatten(2).mT
    return _Moments((weighted.precision - explained).diagonal(0, -2, -1).sum(1), information)
