"""Weighted least squares across patients, with a bias-reduced sandwich and Satterthwaite degrees of freedom."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spide_scverse._arrays import chunks, join

SWEEP_ELEMENTS = {"cpu": 2**17, "cuda": 2**26}
CHUNK_ELEMENTS = {"cpu": 2**19, "cuda": 2**26}


@dataclass(frozen=True)
class Weighted:
    """Each unit's evidence once slopes are allowed to vary between units."""

    precision: Tensor  # (genes, units, niches, niches)
    slopes: Tensor  # (genes, units, niches): the precision times the unit's own slopes

    def __getitem__(self, index: slice | tuple[slice, Tensor]) -> "Weighted":
        return Weighted(self.precision[index], self.slopes[index])


@dataclass(frozen=True)
class UnitDesign:
    """A regression of the units' slopes, and the coefficients to test."""

    matrix: Tensor  # (units, niches, coefficients)
    tested: Tensor  # (tests,)
    patient: Tensor  # (units,), numbered from 0
    paired: bool = False  # whether each patient has slopes of their own
    ridge: Tensor | float = 0  # (coefficients,)
    bias_reduced: bool = True


@dataclass(frozen=True)
class Contrasts:
    """What cannot be estimated is NaN."""

    estimate: Tensor  # (genes, tests)
    model_variance: Tensor  # (genes, tests)
    variance: Tensor  # (genes, tests)
    df: Tensor  # (genes, tests)
    errors: Tensor  # (genes, tests, patients): each patient's part in the error; their squares sum to the sandwich


@dataclass(frozen=True)
class LeastSquares:
    matrix: Tensor  # ([genes,] units, niches, coefficients): the design, less the patients' own slopes if paired
    weighted_design: Tensor  # (genes, units, niches, coefficients)
    inverse: Tensor  # (genes, coefficients, coefficients)
    estimable: Tensor  # (genes, coefficients)
    coefficients: Tensor  # (genes, coefficients)
    residual: Tensor  # (genes, units, niches), times the precision


def weigh(information: Tensor, weighted_slopes: Tensor, slope_variance: Tensor) -> Weighted:
    """Add a variance per niche to each unit's sampling variance, without inverting its information.

    Each niche is a rank-one update. With the matrices' own axes first, those are far quicker than many small solves.
    """
    weighted = Weighted(torch.empty_like(information.contiguous()), torch.empty_like(weighted_slopes.contiguous()))
    varying = slope_variance.nonzero()[:, 0].tolist()
    for genes in chunks(len(information), SWEEP_ELEMENTS[information.device.type] // information.shape[1:].numel()):
        both = torch.cat([information[genes], weighted_slopes[genes, ..., None]], -1).permute(2, 3, 0, 1).contiguous()
        for k in varying:
            both.addcmul_((both[:, k] / (both[k, k] + 1 / slope_variance[k]))[:, None], both[k].clone(), value=-1)
        weighted.precision[genes], weighted.slopes[genes] = (
            both[:, :-1].permute(2, 3, 0, 1),
            both[:, -1].permute(1, 2, 0),
        )
    return weighted


def mean_slopes(weighted: Weighted) -> Tensor:
    """The precision-weighted mean of the units' slopes (genes, niches)."""
    return (_pseudo_inverse(weighted.precision.sum(1))[0] @ weighted.slopes.sum(1)[..., None])[..., 0]


def across_patients(weighted: Weighted, design: UnitDesign, with_df: bool = True) -> Contrasts:
    """Estimate the tested coefficients, with patients as the independent clusters."""
    parts = gene_chunks(weighted.precision, design)
    return join([_sandwich(weighted[genes], design, with_df) for genes in parts], torch.cat)


def least_squares(weighted: Weighted, design: UnitDesign) -> LeastSquares:
    matrix = _within_patients(weighted, design) if design.paired else design.matrix
    weighted_design, rows = weighted.precision @ matrix, matrix.flatten(-3, -2)
    information = rows.mT @ weighted_design.flatten(1, 2)
    information.diagonal(0, -2, -1).add_(design.ridge)
    inverse, estimable = _pseudo_inverse(information)
    coefficients = weighted.slopes.flatten(1)[:, None] @ rows @ inverse
    residual = weighted.slopes - (weighted_design.flatten(1, 2) @ coefficients.mT).view_as(weighted.slopes)
    return LeastSquares(matrix, weighted_design, inverse, estimable, coefficients[:, 0], residual)


def gene_chunks(precision: Tensor, design: UnitDesign) -> list[slice]:
    return chunks(len(precision), CHUNK_ELEMENTS[precision.device.type] // design.matrix.numel())


def _pseudo_inverse(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Act as the pseudo-inverse on the range of each matrix, and say which unit vectors lie in that range."""
    ridge = 1e-11 * matrix.diagonal(0, -2, -1).amax(-1, keepdim=True) + 1e-20
    inverse = torch.linalg.inv_ex(matrix + torch.diag_embed(ridge.expand(matrix.shape[:-1])))[0]
    return inverse, (ridge * inverse.diagonal(0, -2, -1)).abs() < 1e-5


def _per_patient(values: Tensor, patient: Tensor) -> Tensor:
    """Sum (genes, units, ...) within patients, in no set order."""
    n_patients = int(patient.max()) + 1
    return values.new_zeros((len(values), n_patients, *values.shape[2:])).index_add_(1, patient, values)


def _within_patients(weighted: Weighted, design: UnitDesign) -> Tensor:
    """The design less each patient's precision-weighted mean, which absorbs the patients' own slopes."""
    inverse = _pseudo_inverse(_per_patient(weighted.precision, design.patient))[0]
    return (
        design.matrix - (inverse @ _per_patient(weighted.precision @ design.matrix, design.patient))[:, design.patient]
    )


def _sandwich(weighted: Weighted, design: UnitDesign, with_df: bool) -> Contrasts:
    fit = least_squares(weighted, design)
    n_genes, n_units, n_niches = weighted.slopes.shape
    influence = fit.inverse[:, design.tested] @ fit.matrix.flatten(-3, -2).mT
    influence = influence.view(n_genes, -1, n_units, n_niches).transpose(1, 2).contiguous()
    error = (influence * fit.residual[:, :, None]).sum(-1)
    overlap = influence @ fit.weighted_design
    variance = (overlap * fit.inverse[:, None, design.tested]).sum(-1)
    if design.patient.max() + 1 < n_units:
        error, overlap, variance = (_per_patient(values, design.patient) for values in (error, overlap, variance))

    # From here on: (genes, tests, patients, ...).
    error, variance, overlap = error.mT, variance.mT.clamp_min(0), overlap.transpose(1, 2).contiguous()
    projected = (overlap.flatten(1, 2) @ fit.inverse).view_as(overlap)
    fitted = (projected * overlap).sum(-1)
    alone = variance - fitted <= 1e-5 * variance
    inflation = torch.where(alone, 0, variance / (variance - fitted))
    errors = error * inflation.sqrt() if design.bias_reduced else error
    model = variance.sum(-1)
    df = torch.full_like(model, torch.nan)
    if with_df:
        projected *= inflation[..., None]
        gram = projected @ overlap.mT if overlap.shape[-2] < overlap.shape[-1] else projected.mT @ overlap
        between = (gram * gram.mT).sum((-2, -1)) - (inflation * fitted).square().sum(-1)
        df = model.square() / (variance.square().sum(-1) + between.clamp_min(0))
    # A patient who alone determines a coefficient leaves no residual to show how far off they are.
    df = torch.where((variance * alone).sum(-1) > 0.01 * model, 0, df)
    values = fit.coefficients[:, design.tested], model, errors.square().sum(-1), df
    estimate, model, sandwich, df = (torch.where(fit.estimable[:, design.tested], v, torch.nan) for v in values)
    return Contrasts(estimate, model, sandwich, df, errors)
