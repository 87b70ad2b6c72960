"""Weighted least squares of the units' slopes on a design, for a block of genes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from spide_scverse._arrays import chunks, each_field

# A few such arrays fit a CPU's cache, or keep a GPU busy.
CHUNK_ELEMENTS = {"cpu": 2**19, "cuda": 2**26}


@dataclass(frozen=True)
class Weighted:
    """Each unit's evidence once slopes are allowed to vary between units."""

    precision: Tensor  # (genes, units, niches, niches)
    weighted_slopes: Tensor  # (genes, units, niches): the precision times the unit's own slopes
    correction: Tensor | None = None  # (genes, units, niches): the same, for what leaked counts would add to them

    def __getitem__(self, index: slice | Tensor | tuple[slice, Tensor]) -> Self:
        return each_field(self, lambda values: None if values is None else values[index])


@dataclass(frozen=True)
class UnitDesign:
    """A regression of the units' slopes, and the coefficients to test.

    A unit's rows are `dense`, then the identity times each of its `per_niche` values. Never writing those out saves a
    factor of the number of niches in each product.
    """

    dense: Tensor  # ([genes,] units, niches, leading coefficients)
    per_niche: Tensor  # (units, columns): each column has a coefficient for each niche
    tested: Tensor  # (tests,)
    patient: Tensor  # (units,), numbered from 0
    paired: bool = False  # whether each patient has slopes of their own
    ridge: Tensor | float = 0  # (coefficients,)
    bias_reduced: bool = True
    arms: tuple[Tensor, ...] = ()  # the units of two arms, where the tests are just the difference of their means

    @property
    def n_coefficients(self) -> int:
        return self.dense.shape[-1] + self.per_niche.shape[1] * self.dense.shape[-2]

    @cached_property
    def is_mean(self) -> bool:
        """Whether every unit's rows are the identity, so that one large product can serve them all."""
        return self.dense.shape[-1] == 0 and self.per_niche.shape[1] == 1 and bool((self.per_niche == 1).all())

    def matrix(self) -> Tensor:
        """The rows written out (units, niches, coefficients)."""
        return self.times(self.dense.new_ones(1, self.n_coefficients).diag_embed())[0]

    def with_matrix(self, matrix: Tensor) -> Self:
        return replace(self, dense=matrix, per_niche=self.per_niche[:, :0], arms=())

    def mean_of(self, units: Tensor) -> Self:
        """The design for the mean slopes of some units, with their patients numbered afresh."""
        ones, patient = self.per_niche.new_ones(len(units), 1), self.patient[units].unique(return_inverse=True)[1]
        return type(self)(self.dense[units], ones, self.tested - self.tested[0], patient)

    def times(self, values: Tensor) -> Tensor:
        """Each unit's rows times `values` (genes, coefficients, n): (genes, units, niches, n)."""
        (n_genes, _, n), (n_units, n_niches, n_dense) = values.shape, self.dense.shape[-3:]
        by_column = values[:, n_dense:].reshape(n_genes, self.per_niche.shape[1], n_niches * n)
        product = matmul(self.per_niche.expand(n_genes, -1, -1), by_column).view(n_genes, n_units * n_niches, n)
        if n_dense:
            product.baddbmm_(self.dense.flatten(-3, -2).expand(n_genes, -1, -1), values[:, :n_dense])
        return product.view(n_genes, n_units, n_niches, n)

    def total(self, values: Tensor) -> Tensor:
        """The sum of the transposed rows times `values` (genes, units, niches, n): (genes, coefficients, n)."""
        n_genes, n = len(values), values.shape[-1]
        by_column = torch.bmm(self.per_niche.T.expand(n_genes, -1, -1), values.flatten(2))
        if self.dense.shape[-1] == 0:
            return by_column.view(n_genes, -1, n)
        dense = torch.bmm(self.dense.flatten(-3, -2).mT.expand(n_genes, -1, -1), values.flatten(1, 2))
        return torch.cat([dense, by_column.view(n_genes, -1, n)], 1)

    def information(self, precision: Tensor) -> Tensor:
        """(genes, coefficients, coefficients)"""
        n_genes, n_columns, (n_niches, n_dense) = len(precision), self.per_niche.shape[1], self.dense.shape[-2:]
        pairs = (self.per_niche[:, None] * self.per_niche[..., None]).flatten(1).T.expand(n_genes, -1, -1)
        by_pair = torch.bmm(pairs, precision.flatten(2)).view(n_genes, n_columns, n_columns, n_niches, n_niches)
        information = by_pair.transpose(2, 3).reshape(n_genes, n_columns * n_niches, n_columns * n_niches)
        if n_dense:
            border = self.total(precision @ self.dense)
            information = torch.cat([border.mT, torch.cat([border[:, n_dense:], information], 2)], 1)
        information.diagonal(0, 1, 2).add_(self.ridge)
        return information


@dataclass(frozen=True)
class LeastSquares:
    design: UnitDesign  # less the patients' own slopes, if paired
    root: Tensor  # (genes, coefficients, coefficients): times its transpose, the coefficients' covariance
    estimable: Tensor  # (genes, coefficients)
    coefficients: Tensor  # (genes, coefficients)
    fitted: Tensor  # (genes, units, niches)
    residual: Tensor  # (genes, units, niches), times the precision

    def whitened(self) -> Tensor:
        """The rows (genes, units, niches, coefficients) for coefficients that are independent, with variance 1."""
        return self.design.times(self.root)


def weigh(information: Tensor, weighted_slopes: Tensor, slope_variance: Tensor, *correction: Tensor) -> Weighted:
    """Add a variance per niche to each unit's sampling variance, without inverting its information.

    Each niche is a rank-one update. With the matrices' own axes first, those are far quicker than many small solves.
    """
    variances, n = slope_variance.tolist(), len(slope_variance)
    given = [information.reshape(-1, n * n), *(values.reshape(-1, n) for values in (weighted_slopes, *correction))]
    weighted, sizes = [values.new_empty(values.shape) for values in given], [values.shape[1] for values in given]
    for part in chunks(len(given[0]), CHUNK_ELEMENTS[information.device.type] // n**2):
        flat = torch.cat(
            [values[part].T for values in given], out=information.new_empty((sum(sizes), part.stop - part.start))
        )
        rows, update = flat.view(-1, n, flat.shape[1]), flat.new_empty((sum(sizes) // n, flat.shape[1]))
        left, right = update[:, None], update[:n]
        for column, pivot, variance in zip(rows.unbind(1), flat[: n * n : n + 1], variances, strict=True):
            if variance:
                torch.div(column, (pivot + 1 / variance).sqrt_(), out=update)
                rows.addcmul_(left, right, value=-1)
        for values, found in zip(weighted, flat.split(sizes), strict=True):
            values[part] = found.T
    return Weighted(weighted[0].view(information.shape), *(v.view(weighted_slopes.shape) for v in weighted[1:]))


def mean_slopes(weighted: Weighted) -> Tensor:
    """The precision-weighted mean of the units' slopes (genes, niches)."""
    root = _inverse_root(weighted.precision.sum(1))[0]
    return (weighted.weighted_slopes.sum(1, keepdim=True) @ root @ root.mT)[:, 0]


def least_squares(weighted: Weighted, design: UnitDesign) -> LeastSquares:
    design = _within_patients(weighted, design) if design.paired else design
    root, estimable = _inverse_root(design.information(weighted.precision))
    return LeastSquares(design, root, estimable, *regress(weighted.precision, weighted.weighted_slopes, design, root))


def regress(precision: Tensor, response: Tensor, design: UnitDesign, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The last three fields of `LeastSquares`, for a response that is weighted already."""
    coefficients = root @ (root.mT @ design.total(response[..., None]))
    fitted = design.times(coefficients)
    return coefficients[..., 0], fitted[..., 0], response - matmul(precision, fitted)[..., 0]


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Torch is slow to multiply many matrices with nothing to sum over, as for one niche or one column."""
    return left * right if left.shape[-1] == 1 else left @ right


def gene_chunks(n_genes: int, design: UnitDesign) -> list[slice]:
    per_gene = design.dense.shape[:2].numel() * design.n_coefficients
    return chunks(n_genes, CHUNK_ELEMENTS[design.dense.device.type] // per_gene)


def per_patient(values: Tensor, patient: Tensor) -> Tensor:
    """Sum (genes, units, ...) within patients."""
    n_patients = int(patient.max()) + 1
    if n_patients == len(patient):
        return values
    return values.new_zeros((len(values), n_patients, *values.shape[2:])).index_add_(1, patient, values)


def _inverse_root(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A root of what acts as the pseudo-inverse on each matrix's range, and which unit vectors lie in that range."""
    ridge = 1e-11 * matrix.diagonal(0, -2, -1).amax(-1, keepdim=True) + 1e-20
    identity = matrix.new_ones(matrix.shape[-1]).diag()
    matrix = torch.addcmul(matrix, ridge[..., None], identity)
    factor, failure = torch.linalg.cholesky_ex(matrix)
    root = torch.linalg.solve_triangular(factor, identity, upper=False).mT
    # Rounding in the sums over cells can leave a singular matrix a little short of positive.
    if (failed := failure > 0).any():
        values, vectors = torch.linalg.eigh(matrix[failed].nan_to_num(0, 0, 0))
        root[failed] = vectors * values.abs().maximum(ridge[failed]).rsqrt()[:, None]
    return root, ridge * root.square().sum(-1) < 1e-5


def _within_patients(weighted: Weighted, design: UnitDesign) -> UnitDesign:
    """The design less each patient's precision-weighted mean, which absorbs the patients' own slopes."""
    matrix, root = design.matrix(), _inverse_root(per_patient(weighted.precision, design.patient))[0]
    means = root @ (root.mT @ per_patient(weighted.precision @ matrix, design.patient))
    return design.with_matrix(matrix - means[:, design.patient])
