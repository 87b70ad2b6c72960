"""Tests across patients, with a bias-reduced sandwich and Satterthwaite degrees of freedom."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from spide_scverse._arrays import Array, join
from spide_scverse._model import Estimates
from spide_scverse._stats.least_squares import (
    LeastSquares,
    UnitDesign,
    Weighted,
    gene_chunks,
    least_squares,
    matmul,
    per_patient,
    regress,
)

# From here on, two small regressions are quicker than one of twice the size.
MIN_NICHES_FOR_ARMS_APART = 16


@dataclass(frozen=True)
class Contrasts:
    """What cannot be estimated is NaN."""

    estimate: Tensor  # (genes, tests)
    model_variance: Tensor  # (genes, tests)
    variance: Tensor  # (genes, tests)
    df: Tensor  # (genes, tests)
    correction: Tensor  # (genes, tests): what leaked counts would add to the estimate
    correction_variance: Tensor  # (genes, tests)
    errors: Tensor  # (genes, tests, patients): each patient's part in the error; their squares sum to the sandwich

    @classmethod
    def where(cls, estimable: Tensor, found: tuple[Tensor, ...], errors: Tensor) -> Self:
        return cls(*torch.where(estimable, torch.stack(found), torch.nan), errors=errors)  # type: ignore[misc]

    def estimates(self) -> Estimates:
        return Estimates(**{field.name: getattr(self, field.name).cpu().numpy() for field in fields(Estimates)})


def to_numpy(values: Tensor) -> Array:
    return values.float().cpu().numpy()


@dataclass(frozen=True)
class Leverage:
    """What the units' weights alone say of each test."""

    influence: Tensor  # (genes, units or 1, niches, tests): of each weighted slope on each estimate
    variance: Tensor  # (genes, units, tests): each unit's part in the model variance
    inflation: Tensor  # (genes, patients, tests): undoes what fitting takes from each squared error
    df: Tensor  # (genes, tests)

    @classmethod
    def of(cls, precision: Tensor, fit: LeastSquares) -> Self:
        influence, overlap, by_unit = (_of_mean if fit.design.is_mean else _of_any_design)(precision, fit)
        overlap, variance = (per_patient(values, fit.design.patient) for values in (overlap, by_unit))
        fitted, model = vector_norm(overlap, dim=-1).square_(), variance.sum(1)
        alone = variance - fitted <= 1e-5 * variance
        inflation = torch.where(alone, 0, variance / (variance - fitted))
        between = squared_overlaps(overlap.mul_(inflation.sqrt()[..., None])) - (inflation * fitted).square_().sum(1)
        df = model.square() / (variance.square().sum(1) + between.clamp_min_(0))
        # A patient who alone determines a coefficient leaves no residual to show how far off they are.
        return cls(influence, by_unit, inflation, df.masked_fill_((variance * alone).sum(1) > 0.01 * model, 0))


def across_patients(weighted: Weighted, design: UnitDesign) -> Contrasts:
    """Estimate the tested coefficients, with patients as the independent clusters."""
    if design.arms and len(design.tested) >= MIN_NICHES_FOR_ARMS_APART:
        return _difference(weighted, design)
    return join(
        [_sandwich(weighted[genes], design) for genes in gene_chunks(len(weighted.precision), design)], torch.cat
    )


def squared_overlaps(vectors: Tensor) -> Tensor:
    """For vectors (genes, units, tests, n), the squared inner products summed over all pairs of units."""
    by_test = vectors.transpose(1, 2).contiguous()
    gram = by_test @ by_test.mT if by_test.shape[2] < by_test.shape[3] else by_test.mT @ by_test
    return gram.square_().sum((2, 3))


def _of_any_design(precision: Tensor, fit: LeastSquares) -> tuple[Tensor, Tensor, Tensor]:
    """The influence, each unit's covariance with the whitened coefficients, and its part in the variance.

    The second is (genes, units, tests, coefficients).
    """
    influence = fit.design.times(fit.root @ fit.root[:, fit.design.tested].mT)
    on_slopes = matmul(precision, influence)
    return influence, matmul(on_slopes.mT, fit.whitened()), on_slopes.mul_(influence).sum(2).clamp_min_(0)


def _of_mean(precision: Tensor, fit: LeastSquares) -> tuple[Tensor, Tensor, Tensor]:
    """The same, by one product for all the units."""
    covariance, (n_genes, n_units, n, _) = fit.root @ fit.root.mT, precision.shape
    on_slopes = (covariance @ precision.flatten(1, 2).mT).view(n_genes, n, n_units, n)
    overlap = (on_slopes.flatten(1, 2) @ fit.root).view(on_slopes.shape).transpose(1, 2)
    return covariance[:, None], overlap, on_slopes.mul_(covariance[:, :, None]).sum(3).mT.clamp_min_(0)


def _difference(weighted: Weighted, design: UnitDesign) -> Contrasts:
    """The arms share no coefficient, so their variances add up, and their df combine as Welch's do."""
    a, b = (across_patients(weighted[:, arm], design.mean_of(arm)) for arm in design.arms)
    errors = a.errors.new_zeros((*a.estimate.shape, int(design.patient.max()) + 1))
    for arm, own in zip(design.arms, (-a.errors, b.errors), strict=True):
        errors[..., design.patient[arm].unique()] = own
    model = a.model_variance + b.model_variance
    df = model.square() / (a.model_variance.square() / a.df + b.model_variance.square() / b.df)
    found = b.estimate - a.estimate, model, a.variance + b.variance, df, b.correction - a.correction
    return Contrasts(*found, a.correction_variance + b.correction_variance, errors)


def _sandwich(weighted: Weighted, design: UnitDesign) -> Contrasts:
    fit = least_squares(weighted, design)
    leverage = Leverage.of(weighted.precision, fit)
    leaked = torch.zeros_like(fit.residual) if weighted.correction is None else weighted.correction
    correction, _, leaked_residual = regress(weighted.precision, leaked, fit.design, fit.root)
    residuals = torch.stack([fit.residual, leaked_residual], 2)
    errors = matmul(residuals.view(*leverage.influence.shape[:2], -1, residuals.shape[-1]), leverage.influence)
    errors = per_patient(errors.view(*residuals.shape[:3], -1), design.patient)
    if design.bias_reduced:
        errors *= leverage.inflation.sqrt()[:, :, None]
    (sandwich, of_correction), model = errors.square().sum(1).unbind(1), leverage.variance.sum(1)
    found = (
        fit.coefficients[:, design.tested],
        model,
        sandwich,
        leverage.df,
        correction[:, design.tested],
        of_correction,
    )
    return Contrasts.where(fit.estimable[:, design.tested], found, errors[:, :, 0].mT)
