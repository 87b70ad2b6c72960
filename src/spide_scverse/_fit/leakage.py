"""Fit the leakage, and read each block's leaked counts with its counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from spide_scverse._arrays import Array, take
from spide_scverse._cells.leak_rates import estimate_leakage
from spide_scverse._cells.transfer import Transfer
from spide_scverse._fit.plan import Plan, drawn_by_name
from spide_scverse._model import Cohort, Counts, Settings

# Enough markers to tell the sources apart, and no one gene's habits from its type's.
MARKERS, MARKERS_PER_TYPE = 64, 4


@dataclass(frozen=True)
class Piece:
    """Some cells and genes of a batch, which are cut out only when a worker is ready for them."""

    batch: tuple[Array, ...]  # the counts, and any leaked counts
    cells: Array
    genes: Array

    def arrays(self) -> list[Array]:
        genes = slice(self.genes[0], self.genes[-1] + 1)
        return [take(values[self.cells, genes], self.genes - genes.start, 1) for values in self.batch]

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster is sent the piece, and not the batch."""
        return Piece, (tuple(self.arrays()), np.arange(len(self.cells)), np.arange(len(self.genes)))


@dataclass(frozen=True)
class CountSource:
    """For the scheduler. What leaks into a cell depends on the cells of all types, so a batch is read for them all."""

    counts: Counts
    transfer: Transfer | None  # None where nothing leaks
    rates: Array  # (2, types)
    factor: Array  # per row of the transfer
    n_jobs: int

    @classmethod
    def of(cls, cohort: Cohort, plan: Plan, n_jobs: int) -> Self:
        leakage, transfer = plan.leakage, plan.transfer if plan.leakage.by_source.any() else None
        factor = leakage.by_type[cohort.cell_type] * leakage.by_unit[cohort.unit]
        return cls(cohort.counts, transfer, leakage.by_source, factor[transfer.rows if transfer else slice(0)], n_jobs)

    @property
    def is_lazy(self) -> bool:
        return self.counts.is_lazy

    @property
    def bytes_per_gene(self) -> int:
        return self.counts.shape[0] * (self.counts.dtype.itemsize + bool(self.transfer) * self._leaked_type.itemsize)

    @property
    def _leaked_type(self) -> np.dtype[Any]:
        return np.dtype(np.float16 if self.counts.dtype.itemsize <= 2 else np.float32)

    def read(self, selections: Sequence[tuple[Array, Array]]) -> list[Piece]:
        genes, transfer = np.unique(np.concatenate([some for _, some in selections])), self.transfer
        if transfer is None:
            rows = np.unique(np.concatenate(list({id(cells): cells for cells, _ in selections}.values())))
            batch: tuple[Array, ...] = (self.counts.read(rows, genes),)
        else:
            counts = self.counts.read(rows := transfer.rows, genes)
            batch = counts, transfer.received(counts, self.rates, self.n_jobs, self.factor, self._leaked_type)
        return [Piece(batch, rows.searchsorted(cells), genes.searchsorted(some)) for cells, some in selections]


def with_leakage(cohort: Cohort, plan: Plan, settings: Settings, n_jobs: int) -> Plan:
    """The rates come from all the types and the panel at large, whichever of them are reported."""
    if not settings.leakage or settings.is_linear:
        return plan
    usable = plan.depth > 0
    transfer, markers = Transfer.of(cohort, usable, n_jobs), _markers(cohort, plan)
    leakage = estimate_leakage(cohort, transfer, cohort.counts.read(transfer.rows, markers), usable, n_jobs)
    return replace(plan, transfer=transfer, leakage=leakage)


def _markers(cohort: Cohort, plan: Plan) -> Array:
    """For each type, the genes whose leakage would stand out most in the others."""
    genes = drawn_by_name(cohort.genes, np.flatnonzero(cohort.is_gene & plan.measured.all(0)))
    n_cells = plan.type_cells.sum(1)
    mean = plan.gene_totals[:, genes] / n_cells.clip(1)[:, None]
    precision = n_cells[:, None] / (0.01 + mean + mean**2)
    standing_out = mean**2 * (precision.sum(0) - precision)
    best_rank = (-standing_out).argsort(1, kind="stable").argsort(1).min(0)
    return np.sort(genes[best_rank.argsort(kind="stable")[: max(MARKERS, MARKERS_PER_TYPE * len(mean))]])
