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
    per_patient,
    regress,
)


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

    influence: Tensor  # (genes, units, niches, tests): of each weighted slope on each estimate
    variance: Tensor  # (genes, units, tests): each unit's part in the model variance
    inflation: Tensor  # (genes, patients, tests): undoes what fitting takes from each squared error
    df: Tensor  # (genes, tests)

    @classmethod
    def of(cls, precision: Tensor, fit: LeastSquares) -> Self:
        influence = fit.design.times(fit.root @ fit.root[:, fit.design.tested].mT)
        on_slopes = precision @ influence
        # A unit's covariance with the whitened coefficients (genes, units, tests, coefficients).
        overlap, by_unit = on_slopes.mT @ fit.whitened(), on_slopes.mul_(influence).sum(2).clamp_min_(0)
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
    return join(
        [_sandwich(weighted[genes], design) for genes in gene_chunks(len(weighted.precision), design)], torch.cat
    )


def squared_overlaps(vectors: Tensor) -> Tensor:
    """For vectors (genes, units, tests, n), the squared inner products summed over all pairs of units."""
    by_test = vectors.transpose(1, 2).contiguous()
    gram = by_test @ by_test.mT if by_test.shape[2] < by_test.shape[3] else by_test.mT @ by_test
    return gram.square_().sum((2, 3))


def _sandwich(weighted: Weighted, design: UnitDesign) -> Contrasts:
    fit = least_squares(weighted, design)
    leverage = Leverage.of(weighted.precision, fit)
    leaked = torch.zeros_like(fit.residual) if weighted.correction is None else weighted.correction
    correction, _, leaked_residual = regress(weighted.precision, leaked, fit.design, fit.root)
    errors = per_patient(torch.stack([fit.residual, leaked_residual], 2) @ leverage.influence, design.patient)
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
