"""Read counts in chunks, whether they are dense or sparse, in memory, backed on disk or lazy."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from spide_scverse._arrays import Array, chunks

CHUNK_ELEMENTS = 2**23
CONTROL_PROBE = re.compile(
    r"NegPrb|Negative[-_ ]?\d|NegControl|SystemControl|FalseCode|Blank[-_ \d]|(Unassigned|Deprecated)Codeword"
    r"|Intergenic|antisense_",
    re.IGNORECASE,
)


def is_gene(names: Sequence[str]) -> Array:
    """False for the vendors' control probes."""
    return np.array([not CONTROL_PROBE.match(name) for name in names], bool)


def asked_genes(names: Sequence[str], chosen: list[str] | None) -> Array:
    return is_gene(names) if chosen is None else np.isin(np.array(names, object), chosen)


@dataclass(frozen=True)
class CountReader:
    matrix: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def is_lazy(self) -> bool:
        return hasattr(self.matrix, "compute")

    @property
    def _by_gene(self) -> bool:
        return getattr(self.matrix, "format", None) == "csc"

    def chunks(self) -> Iterator[tuple[slice, slice, sparse.csr_array]]:
        """Cover the matrix once along the axis that is cheap to cut, with no zero or position stored twice."""
        n_cells, n_genes = self.shape
        if self._by_gene:
            for genes in chunks(n_genes, CHUNK_ELEMENTS // n_cells):
                yield slice(0, n_cells), genes, _canonical(self.matrix[:, genes])
        elif self.is_lazy:
            ends = np.cumsum(self.matrix.chunks[0])
            for start, end in zip((0, *ends[:-1]), ends, strict=True):
                yield slice(start, end), slice(0, n_genes), _canonical(self.matrix[start:end].compute(scheduler="sync"))
        else:
            for cells in chunks(n_cells, CHUNK_ELEMENTS // n_genes):
                yield cells, slice(0, n_genes), _canonical(_rows(self.matrix, cells))

    def read(self, selections: Sequence[tuple[Array, Array]]) -> list[sparse.csr_array]:
        """The float32 counts of each (cells, ascending genes), in one pass."""
        ascending = [np.sort(cells) for cells, _ in selections]
        pieces: list[list[sparse.csr_array]] = [[] for _ in selections]
        for cells, genes, chunk in self.chunks():
            for found, rows, (_, columns) in zip(pieces, ascending, selections, strict=True):
                piece = chunk[_inside(rows, cells)][:, _inside(columns, genes)]
                found.append(piece.astype(np.float32, copy=False))
        stack = sparse.hstack if self._by_gene else sparse.vstack
        return [
            stack(pieces.pop(0), format="csr")[np.searchsorted(rows, cells)]
            for rows, (cells, _) in zip(ascending, selections, strict=True)
        ]


def _inside(ascending: Array, span: slice) -> Array:
    first, last = np.searchsorted(ascending, (span.start, span.stop))
    return ascending[first:last] - span.start


def _rows(matrix: Any, cells: slice) -> Any:
    if not sparse.issparse(matrix):
        return matrix[cells]
    # Several times quicker than scipy's slicing, which tests every entry.
    starts = matrix.indptr[cells.start : cells.stop + 1]
    entries = slice(starts[0], starts[-1])
    parts = matrix.data[entries], matrix.indices[entries], starts - starts[0]
    return sparse.csr_array(parts, shape=(len(starts) - 1, matrix.shape[1]))


def _canonical(chunk: Any) -> sparse.csr_array:
    if not sparse.issparse(chunk):
        return _from_dense(np.asarray(chunk))
    chunk = sparse.csr_array(chunk)
    if not (chunk.has_canonical_format and chunk.data.all()):
        chunk = chunk.copy()
        chunk.sum_duplicates()
        chunk.eliminate_zeros()
    return chunk


def _from_dense(dense: Array) -> sparse.csr_array:
    # Several times quicker than scipy's conversion, which goes by way of coordinates.
    stored = np.flatnonzero(dense != 0)
    starts = np.searchsorted(stored, np.arange(len(dense) + 1) * dense.shape[1]).astype(np.int32)
    columns = stored.astype(np.uint32) % np.uint32(dense.shape[1])
    values = dense.ravel()[stored].astype(np.promote_types(dense.dtype, np.float32), copy=False)
    return sparse.csr_array((values, columns.view(np.int32), starts), shape=dense.shape)
