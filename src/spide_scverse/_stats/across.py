"""Tests across patients, with a bias-reduced sandwich and Satterthwaite degrees of freedom."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.linalg import vector_norm

from spide_scverse._arrays import Array, join
from spide_scverse._model import Estimates
from spide_scverse._stats.least_squares import UnitDesign, Weighted, gene_chunks, least_squares, per_patient, regress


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

    def estimates(self) -> Estimates:
        return Estimates(**{field.name: getattr(self, field.name).cpu().numpy() for field in fields(Estimates)})


def to_numpy(values: Tensor) -> Array:
    return values.float().cpu().numpy()


def across_patients(weighted: Weighted, design: UnitDesign, with_df: bool = True) -> Contrasts:
    """Estimate the tested coefficients, with patients as the independent clusters."""
    parts = gene_chunks(len(weighted.precision), design)
    return join([_sandwich(weighted[genes], design, with_df) for genes in parts], torch.cat)


def squared_overlaps(vectors: Tensor) -> Tensor:
    """For vectors (genes, units, tests, n), the squared inner products summed over all pairs of units."""
    by_test = vectors.transpose(1, 2).contiguous()
    gram = by_test @ by_test.mT if by_test.shape[2] < by_test.shape[3] else by_test.mT @ by_test
    return gram.square_().sum((2, 3))


def _sandwich(weighted: Weighted, design: UnitDesign, with_df: bool) -> Contrasts:
    fit = least_squares(weighted, design)
    influence = fit.design.times(fit.root @ fit.root[:, design.tested].mT)
    on_slopes = weighted.precision @ influence
    # Each is (genes, units, tests, ...). The overlap is a unit's covariance with the whitened coefficients.
    overlap = on_slopes.mT @ fit.whitened()
    leaked = torch.zeros_like(fit.residual) if weighted.correction is None else weighted.correction
    correction, _, leaked_residual = regress(weighted.precision, leaked, fit.design, fit.root)
    variance, error = on_slopes.mul_(influence).sum(2), torch.stack([fit.residual, leaked_residual], 2) @ influence
    if design.patient.max() + 1 < len(design.patient):
        error, overlap, variance = (per_patient(values, design.patient) for values in (error, overlap, variance))

    fitted = vector_norm(overlap, dim=-1).square_()
    left = variance.clamp_min_(0) - fitted
    alone = left <= 1e-5 * variance
    inflation = torch.where(alone, 0, variance / left)
    scale = inflation.sqrt()
    errors = error * scale[:, :, None] if design.bias_reduced else error
    model = variance.sum(1)
    df = torch.full_like(model, torch.nan)
    if with_df:
        between = squared_overlaps(overlap.mul_(scale[..., None])) - (inflation * fitted).square_().sum(1)
        df = model.square() / (variance.square().sum(1) + between.clamp_min_(0))
    # A patient who alone determines a coefficient leaves no residual to show how far off they are.
    df.masked_fill_((variance * alone).sum(1) > 0.01 * model, 0)
    sandwich, correction_variance = errors.square().sum(1).unbind(1)
    found = fit.coefficients[:, design.tested], model, sandwich, df, correction[:, design.tested], correction_variance
    estimable = fit.estimable[:, design.tested]
    estimate, model, sandwich, df, correction, correction_variance = torch.where(
        estimable, torch.stack(found), torch.nan
    )
    return Contrasts(estimate, model, sandwich, df, correction, correction_variance, errors[:, :, 0].mT)
