"""A block of genes, and passes over its cells.

Torch hands the interpreter to another thread at each call, again when it frees a tensor, and again in an in-place
method. So a pass cuts its views beforehand, and writes with `out=`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from spide_scverse._arrays import Array, chunks
from spide_scverse._cells.cell_model import CellDesign, Coefficients

# Far beyond any count, while a squared mean still fits float32.
LOG2_MEAN_LIMIT = 40


class Terms(NamedTuple):
    """Of the cells of a run, with mean μ and dispersion ψ."""

    inflation: Tensor  # 1 + ψμ, the variance over the mean
    residual: Tensor  # (y - μ) / (1 + ψμ)
    weight: Tensor  # μ / (1 + ψμ)

    def from_means(self, counts: Tensor, dispersion: Tensor, one: Tensor) -> None:
        """Fill them all in, once `weight` holds the means."""
        inflation, residual, mean = self
        torch.addcmul(one, mean, dispersion, out=inflation)
        torch.div(torch.sub(residual.copy_(counts), mean, out=residual), inflation, out=residual)
        torch.div(mean, inflation, out=mean)


@dataclass(frozen=True)
class Run:
    """Some slabs of a block."""

    slabs: slice
    stratum: Tensor  # (slabs,)
    counts: Tensor  # (slabs, length, genes)
    padding: Tensor  # (slabs, length, 1): an offset that leaves the padding no mean to speak of
    by_slot: Tensor  # (slabs, length, 1 + slopes)
    by_column: Tensor  # (slabs, 1 + slopes, length)

    def add(self, totals: Tensor, values: Tensor, axis: int = 0) -> None:
        """Add a value per slab to its stratum's total."""
        torch.index_add(totals, axis, self.stratum, values.double(), out=totals)

    def project(self, totals: Tensor, values: Tensor) -> None:
        """Add each column's product with `values` (..., slabs, length, genes) to (..., strata, 1 + slopes, genes)."""
        self.add(totals, self.by_column @ values, -3)


@dataclass(frozen=True)
class Block:
    """The counts of a block of genes, with the model for them."""

    design: CellDesign
    counts: Tensor  # (slabs, length, genes), in the narrow type that they were read in
    totals: Tensor  # (strata, genes)
    leaked: Tensor | None = None  # (slabs, length, genes): the part of the counts that other types are taken to give
    measured: Tensor | None = None  # (strata, genes), for fits in which a stratum with no counts would still count
    sizes: Tensor | None = None  # (slabs, length, 1), where each count is the mean of a pool of so many cells

    @classmethod
    def of(cls, design: CellDesign, counts: Array, leaked: Array | None = None) -> Self:
        """From arrays (cells, genes)."""
        slabs, laid_out = design.slabs, design.slabs.lay_out(counts)
        by_slab = [laid_out[run].sum(1, dtype=torch.float32) for run in slabs.runs(counts.shape[1])]
        totals = slabs.total(torch.cat(by_slab))
        return cls(design, laid_out, totals, None if leaked is None else slabs.lay_out(leaked))

    @property
    def n_genes(self) -> int:
        return self.counts.shape[-1]

    def __getitem__(self, genes: slice | Tensor) -> Self:
        def of(values: Any) -> Any:
            if values is None or isinstance(genes, slice):
                return None if values is None else values[..., genes]
            return values.gather(-1, genes.expand(*values.shape[:-1], -1))

        return type(self)(self.design, of(self.counts), of(self.totals), of(self.leaked), of(self.measured), self.sizes)

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Values (slabs, ...) by run."""
        return values.split_with_sizes(self._slabs_per_run)

    def scratch[Views](self, n: int, cut: Callable[[Tensor], Views]) -> list[Views]:
        """For each run, what `cut` makes of n arrays in the shape of its counts, all in the same memory."""
        per_slab = self.counts.shape[1:]
        memory = self.design.columns.new_empty((n * max(self._slabs_per_run), *per_slab))
        views = {size: cut(memory[: n * size].view(n, size, *per_slab)) for size in set(self._slabs_per_run)}
        return [views[size] for size in self._slabs_per_run]

    @cached_property
    def _spans(self) -> list[slice]:
        return self.design.slabs.runs(max(self.n_genes, self.design.upper.shape[1] // 4))

    @cached_property
    def _slabs_per_run(self) -> list[int]:
        return [span.stop - span.start for span in self._spans]

    @cached_property
    def runs(self) -> list[Run]:
        columns = self.design.columns
        padding = (columns[0, ..., None] - 1) * LOG2_MEAN_LIMIT
        by_slab = self.design.slabs.group, self.counts, padding, columns.permute(1, 2, 0), columns.transpose(0, 1)
        return list(map(Run, self._spans, *map(self.split, by_slab), strict=True))

    def products(self, first: int = 0) -> Iterator[Tensor]:
        """For each run, the products of the pairs of columns from `first` on (pairs, slots), valid until the next."""
        columns, slots = self.design.columns[first:].flatten(1), [n * self.counts.shape[1] for n in self._slabs_per_run]
        row_sizes = list(range(len(columns), 0, -1))
        groups = [slots[runs] for runs in chunks(len(slots), self.n_genes // sum(row_sizes))]
        memory = columns.new_empty(sum(row_sizes) * max(map(sum, groups)))
        for some, sizes in zip(columns.split_with_sizes([sum(sizes) for sizes in groups], 1), groups, strict=True):
            products = memory[: sum(row_sizes) * sum(sizes)].view(-1, sum(sizes))
            for i, row in enumerate(products.split_with_sizes(row_sizes)):
                torch.mul(some[i], some[i:], out=row)
            yield from products.split_with_sizes(sizes, 1)

    def linearise(self, at: Coefficients, into: Iterable[Terms]) -> Iterator[Run]:
        """Fill the terms of each run in turn."""
        # Base 2 has the quicker exponential.
        by_stratum = torch.cat([at.intercepts[:, None], at.slopes.expand(len(at.intercepts), -1, -1)], 1)
        by_slab = by_stratum.div_(math.log(2)).float().index_select(0, self.design.slabs.group)
        dispersion, one = at.dispersion.float(), by_slab.new_ones(())
        for run, coefficients, terms in zip(self.runs, self.split(by_slab), into, strict=True):
            mean = torch.baddbmm(run.padding, run.by_slot, coefficients, out=terms.weight)
            torch.exp2(torch.clamp(mean, -LOG2_MEAN_LIMIT, LOG2_MEAN_LIMIT, out=mean), out=mean)
            terms.from_means(run.counts, dispersion, one)
            yield run
