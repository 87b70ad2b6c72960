"""The cell model of one index type: mean = exp(intercept[stratum] + columns @ slopes)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from spide_scverse._arrays import Array, per_group
from spide_scverse._cells.packed import triangle
from spide_scverse._cells.slabs import Slabs


@dataclass(frozen=True)
class CellDesign:
    """What the genes of an index type share.

    A stratum is the cells with one intercept. A unit is the strata with one piece of evidence: a patient, or a patient
    under one condition.
    """

    slabs: Slabs  # cells by stratum
    columns: Tensor  # (1 + slopes, slabs, length): ones, log depth, covariates, niches; all zero in the padding
    unit: Tensor  # (strata,)
    n_units: int
    upper: Tensor  # (2, pairs): the upper triangle of the columns, row by row, so the pairs with the ones come first

    @classmethod
    def of(cls, columns: Array, stratum: Array, unit: Array, device: torch.device) -> Self:
        """From centred columns (cells, slopes), with cells in ascending order of stratum."""
        slabs = Slabs.of(stratum, device)
        by_slab = (
            slabs.lay_out(np.column_stack([np.ones(len(columns)), columns]).astype(np.float32))
            .permute(2, 0, 1)
            .contiguous()
        )
        upper = triangle(len(by_slab), device)
        return cls(slabs, by_slab, torch.as_tensor(per_group(stratum, unit), device=device), int(unit.max()) + 1, upper)

    @property
    def n_slopes(self) -> int:
        return len(self.columns) - 1

    def without(self, n_slopes: int) -> Self:
        """The design without its last slopes."""
        n = len(self.columns) - n_slopes
        return replace(self, columns=self.columns[:n], upper=triangle(n, self.upper.device))

    def per_unit(self, values: Tensor) -> Tensor:
        """Sum values (strata, ...) within units. Where each has one stratum, they are not copied."""
        if self.n_units == len(self.unit):
            return values
        return values.new_zeros((self.n_units, *values.shape[1:])).index_add_(0, self.unit, values)


@dataclass(frozen=True)
class Coefficients:
    """Float64 coefficients of a block of genes."""

    intercepts: Tensor  # (strata, genes)
    slopes: Tensor  # (slopes, genes), or (strata, slopes, genes) where each stratum has its own
    dispersion: Tensor  # (genes,)
