"""The cell model of one index type: mean = exp(intercept[stratum] + columns @ slopes) + leaked counts."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from spide_scverse._arrays import Array, per_group
from spide_scverse._cells.slabs import Slabs

LOG2_MEAN_LIMIT = 40


@dataclass(frozen=True)
class Design:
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
        by_slab = slabs.spread(np.column_stack([np.ones(len(columns)), columns])).permute(2, 0, 1).contiguous()
        upper = torch.triu_indices(len(by_slab), len(by_slab), device=device)
        return cls(slabs, by_slab, torch.as_tensor(per_group(stratum, unit), device=device), int(unit.max()) + 1, upper)

    @property
    def n_slopes(self) -> int:
        return len(self.columns) - 1

    def without(self, n_slopes: int) -> Self:
        """The design without its last slopes."""
        n = len(self.columns) - n_slopes
        return replace(self, columns=self.columns[:n], upper=torch.triu_indices(n, n, device=self.upper.device))

    def products(self, run: slice, first: int = 0) -> Tensor:
        """Products of pairs of columns (pairs, slabs, length), from pair number `first` on."""
        columns, (left, right) = self.columns[:, run], self.upper[:, first:]
        return columns.index_select(0, left).mul_(columns.index_select(0, right))

    def project(self, totals: Tensor, run: slice, values: Tensor) -> None:
        """Add each column's product with `values` (slabs, length, genes) to `totals` (strata, 1 + slopes, genes)."""
        self.slabs.add(totals, run, torch.bmm(self.columns[:, run].transpose(0, 1), values))

    def per_unit(self, values: Tensor) -> Tensor:
        """Sum values (strata, ...) within units."""
        return values.new_zeros((self.n_units, *values.shape[1:])).index_add_(0, self.unit, values)


@dataclass(frozen=True)
class Leak:
    """Counts that segmentation hands over: rate[unit] * reach @ profile[unit]."""

    reach: Tensor  # (slabs, length, types)
    profile: Tensor  # (units, types, genes)
    rate: Tensor  # (units,)


@dataclass(frozen=True)
class Coefficients:
    """Float64 coefficients of a block of genes."""

    intercepts: Tensor  # (strata, genes)
    slopes: Tensor  # (slopes, genes), or (strata, slopes, genes) where each stratum has its own
    dispersion: Tensor  # (genes,)

    def working(self) -> Self:
        """As `Block.means` takes them: float32, and in base 2, whose exponential is the quicker."""
        intercepts, slopes = ((values / math.log(2)).float() for values in (self.intercepts, self.slopes))
        return type(self)(intercepts, slopes, self.dispersion.float())


@dataclass(frozen=True)
class Block:
    """The counts of a block of genes, with the model for them."""

    design: Design
    counts: Tensor  # (slabs, length, genes)
    leak: Leak | None = None

    @property
    def n_genes(self) -> int:
        return self.counts.shape[-1]

    def runs(self) -> list[slice]:
        return self.design.slabs.runs(max(self.n_genes, self.design.upper.shape[1] // 4))

    def stratum_totals(self) -> Tensor:
        totals = self.design.slabs.totals(self.n_genes)
        self.design.slabs.add(totals, slice(None), self.counts.sum(1))
        return totals

    def take(self, genes: Tensor) -> Self:
        leak = self.leak and replace(self.leak, profile=self.leak.profile[..., genes])
        counts = self.counts.gather(2, genes.expand(*self.counts.shape[:2], -1))
        return replace(self, counts=counts, leak=leak)

    def means(self, run: slice, working: Coefficients) -> tuple[Tensor, Tensor]:
        """The cells' own means, and those with the leaked counts: the same tensor where nothing leaks."""
        design, stratum = self.design, self.design.slabs.group[run]
        slopes = working.slopes[stratum] if working.slopes.ndim == 3 else working.slopes.expand(len(stratum), -1, -1)
        own = torch.bmm(
            design.columns[:, run].permute(1, 2, 0), torch.cat([working.intercepts[stratum, None], slopes], 1)
        )
        own.clamp_(-LOG2_MEAN_LIMIT, LOG2_MEAN_LIMIT).exp2_()
        if self.leak is None:
            return own, own
        unit = design.unit[stratum]
        return own, torch.baddbmm(own, self.leak.reach[run], self.leak.profile[unit] * self.leak.rate[unit, None, None])


def unpack(packed: Tensor) -> Tensor:
    """Symmetric matrices (..., n, n, genes) from their upper triangles (..., pairs, genes)."""
    n = math.isqrt(2 * packed.shape[-2])
    left, right = torch.triu_indices(n, n, device=packed.device)
    pair = left.new_empty((n, n))
    pair[left, right] = pair[right, left] = torch.arange(len(left), device=left.device)
    return packed.index_select(-2, pair.flatten()).unflatten(-2, (n, n))


def by_gene(values: Tensor) -> Tensor:
    """With the genes' axis moved from last to first."""
    return values.movedim(-1, 0).contiguous()


def laid_out(counts: Array, slabs: Slabs) -> Tensor:
    """Counts (cells, genes) as float32 (slabs, length, genes)."""
    padded = counts.take(slabs.item.ravel(), 0, mode="clip")
    padded[slabs.item.ravel() == len(counts)] = 0
    return torch.as_tensor(padded, device=slabs.group.device).float().view(*slabs.item.shape, -1)
