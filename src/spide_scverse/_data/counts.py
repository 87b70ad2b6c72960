"""Read counts in chunks, whether they are dense or sparse, in memory, backed on disk or lazy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import zarr
from scipy import sparse

from spide_scverse._arrays import Array, chunks, take
from spide_scverse._model import Counts
from spide_scverse._run.device import empty_batch
from spide_scverse._run.threads import in_threads

# Pieces of a few MB stay in a CPU's cache. Lazy ones are larger, since each read has a fixed cost.
CHUNK_ELEMENTS = 2**21
LAZY_ELEMENTS = 2**23
HELD_ELEMENTS = 2**19
MIN_CHUNK_GENES = 16
# Sparser counts are quicker to pass over as they are. The bytes are half of what a batch of the scheduler's takes.
MIN_HELD_DENSITY, MAX_HELD_BYTES = 0.08, 2**28
# Below this share of a piece's genes, it is quicker to pick them out before they are made dense.
FEW_GENES = 0.1
# Intensities are read as multiples of this, so that their sums are exact and do not depend on the order of the genes.
GRAIN = 2.0**-20


@dataclass(frozen=True)
class CountReader:
    matrix: Any
    n_jobs: int = 1
    dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009 - the narrowest that holds the values
    needs_tidying: bool = False  # it stores a zero, or a position twice
    ignored: Array | None = None  # (genes,): columns that are read as zero, whatever they hold
    unit: Array | None = None  # (genes,): for intensities, the value that is read as one count
    density: float = 1  # the share of the values that are not zero

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def is_lazy(self) -> bool:
        return self._is_dask or getattr(self.matrix, "backend", None) == "zarr" or isinstance(self.matrix, zarr.Array)

    @property
    def _is_dask(self) -> bool:
        return hasattr(self.matrix, "compute")

    def map[Result](self, function: Callable[[slice, slice, sparse.csr_array], Result]) -> Iterator[Result]:
        """Apply a function to the cells, genes and counts of pieces that cover the matrix once."""

        def apply(span: tuple[slice, slice]) -> Result:
            piece = _as_csr(self._piece(*span))
            if self.ignored is not None:
                values = np.where(self.ignored[span[1]][piece.indices], 0, piece.data)
                piece = tidied(sparse.csr_array((values, piece.indices, piece.indptr), piece.shape))
            elif self.needs_tidying:
                piece = tidied(piece)
            return function(*span, piece if self.unit is None else _in_units(piece, self.unit[span[1]]))

        return in_threads(apply, self._spans(), self.n_jobs)

    def read(self, cells: Array, genes: Array) -> Array:
        dense, order = empty_batch((len(cells), len(genes)), self.dtype), np.argsort(cells)
        rows = cells[order]

        def fill(span: slice, gene_span: slice, piece: sparse.csr_array) -> None:
            inside, columns = _inside(rows, span), _inside(genes, gene_span)
            wanted = genes[columns] - gene_span.start
            if len(wanted) < piece.shape[1] * FEW_GENES:
                piece, wanted = piece[:, wanted], np.arange(len(wanted))
            values = sparse.csr_array((piece.data.astype(self.dtype), piece.indices, piece.indptr), piece.shape)
            dense[order[inside], columns] = take(take(values.toarray(), rows[inside] - span.start, 0), wanted, 1)

        for _ in self.map(fill):
            pass
        return dense

    def held(self) -> Counts:
        """Made dense once for all the passes of a fit, where that is quicker and takes little memory."""
        n_cells, n_genes = self.shape
        if self.is_lazy or self.density < MIN_HELD_DENSITY or n_cells * n_genes * self.dtype.itemsize > MAX_HELD_BYTES:
            return self
        return HeldCounts(self.read(np.arange(n_cells), np.arange(n_genes)), self.n_jobs)

    def _spans(self) -> list[tuple[slice, slice]]:
        """Cut along the axis that is cheap to cut."""
        n_cells, n_genes = self.shape
        cells, genes = slice(0, n_cells), slice(0, n_genes)
        if self._is_dask:
            rows, columns = (np.cumsum([0, *sizes]) for sizes in self.matrix.chunks)
            if len(rows) == 2:
                return [(cells, slice(*ends)) for ends in pairwise(columns.tolist())]
            # Dask costs milliseconds a call, so its chunks are taken several at a time.
            step = max(LAZY_ELEMENTS // (n_genes * rows[1]), 1)
            return [(slice(*ends), genes) for ends in pairwise([*rows[:-1:step].tolist(), n_cells])]
        if getattr(self.matrix, "format", None) == "csc":
            return [(cells, part) for part in chunks(n_genes, max(CHUNK_ELEMENTS // n_cells, MIN_CHUNK_GENES))]
        return [
            (part, genes) for part in chunks(n_cells, (LAZY_ELEMENTS if self.is_lazy else CHUNK_ELEMENTS) // n_genes)
        ]

    def _piece(self, cells: slice, genes: slice) -> Any:
        matrix = self.matrix
        if self._is_dask:
            return matrix[cells, genes].compute(scheduler="sync")
        if sparse.issparse(matrix) and matrix.format == "csr":
            # Scipy would copy the rows, which takes as long as most passes do.
            starts = matrix.indptr[cells.start : cells.stop + 1]
            piece = sparse.csr_array((len(starts) - 1, matrix.shape[1]))
            stored = slice(starts[0], starts[-1])
            piece.data, piece.indices, piece.indptr = matrix.data[stored], matrix.indices[stored], starts - starts[0]
            return piece
        return matrix[:, genes] if getattr(matrix, "format", None) == "csc" else matrix[cells]


@dataclass(frozen=True)
class HeldCounts:
    values: Array
    n_jobs: int
    is_lazy: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def map[Result](self, function: Callable[[slice, slice, Array], Result]) -> Iterator[Result]:
        (n_cells, n_genes), genes = self.shape, slice(0, self.shape[1])
        spans = chunks(n_cells, HELD_ELEMENTS // n_genes)
        return in_threads(lambda cells: function(cells, genes, self.values[cells]), spans, self.n_jobs)

    def read(self, cells: Array, genes: Array) -> Array:
        values = take(self.values, genes, 1)
        return values if np.array_equal(cells, np.arange(len(values))) else values[cells]


def _in_units(piece: sparse.csr_array, unit: Array) -> sparse.csr_array:
    values = np.ceil(piece.data / (unit * GRAIN)[piece.indices]) * GRAIN
    return sparse.csr_array((values.astype(np.float32), piece.indices, piece.indptr), piece.shape)


def _inside(ascending: Array, span: slice) -> slice:
    return slice(*np.searchsorted(ascending, (span.start, span.stop)))


def _as_csr(piece: Any) -> sparse.csr_array:
    if isinstance(piece, sparse.csr_array):
        return piece
    return sparse.csr_array(piece) if sparse.issparse(piece) else _from_dense(np.asarray(piece))


def is_tidy(piece: sparse.csr_array) -> bool:
    return bool(piece.has_canonical_format and piece.data.all())


def tidied(piece: sparse.csr_array) -> sparse.csr_array:
    piece = piece.copy()
    piece.sum_duplicates()
    piece.eliminate_zeros()
    return piece


def _from_dense(dense: Array) -> sparse.csr_array:
    # Several times quicker than scipy's conversion, which goes by way of coordinates.
    stored = np.flatnonzero(dense != 0)
    starts = np.searchsorted(stored, np.arange(len(dense) + 1) * dense.shape[1]).astype(np.int32)
    columns = stored.astype(np.uint32) % np.uint32(dense.shape[1])
    values = dense.ravel()[stored].astype(np.promote_types(dense.dtype, np.float32), copy=False)
    return sparse.csr_array((values, columns.view(np.int32), starts), shape=dense.shape)
