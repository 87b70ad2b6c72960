"""Two passes over all the counts, for what a block of genes cannot know: library sizes, depths and type profiles."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from scipy import sparse

from spide_scverse._arrays import Array, members


class Counts(Protocol):
    """A picklable source of counts, cells by genes."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def is_lazy(self) -> bool:
        """Whether a copy of the source carries no counts, only the way to them."""

    def chunks(self) -> Iterator[tuple[slice, slice, sparse.csr_array]]:
        """Cover the matrix once, with the cells and genes of each piece."""

    def read(self, selections: Sequence[tuple[Array, Array]]) -> list[sparse.csr_array]:
        """The counts of each (cells, ascending genes), in one pass."""


def libraries(counts: Counts, is_gene: Array) -> Array:
    library = np.zeros(counts.shape[0])
    for cells, genes, chunk in counts.chunks():
        library[cells] += chunk @ is_gene[genes].astype(float)
    return library


def libraries_and_totals(counts: Counts, is_gene: Array, group: Array, n_groups: int) -> tuple[Array, Array]:
    """Each cell's library size, and each group's total counts (groups, genes)."""
    library, totals = np.zeros(counts.shape[0]), np.zeros((n_groups + 1, counts.shape[1]))
    for cells, genes, chunk in counts.chunks():
        chunk = sparse.csr_array((chunk.data.astype(float), chunk.indices, chunk.indptr), chunk.shape)
        library[cells] += _magnitudes(chunk) @ is_gene[genes].astype(float)
        present, code = np.unique(group[cells], return_inverse=True)
        positions = code.astype(chunk.indices.dtype).repeat(np.diff(chunk.indptr)), chunk.indices
        totals[present, genes] += sparse.coo_array((chunk.data, positions), (len(present), chunk.shape[1])).toarray()
    return library, totals[:-1] * is_gene


def depths_and_detection(counts: Counts, cell_type: Array, gene_weights: Array) -> tuple[Array, Array]:
    """Each cell's counts weighted by its type's `gene_weights`, and the cells with a count (types, genes)."""
    depth, detected = np.zeros(counts.shape[0]), np.zeros(gene_weights.shape, int)
    for cells, genes, chunk in counts.chunks():
        for k, rows in enumerate(members(cell_type[cells])):
            part = _magnitudes(chunk[rows])
            depth[cells][rows] += part @ gene_weights[k, genes]
            detected[k, genes] += np.bincount(part.indices, minlength=part.shape[1])
    return depth, detected


def _magnitudes(chunk: sparse.csr_array) -> sparse.csr_array:
    # Scaled values, which least squares takes, can be negative.
    return abs(chunk) if chunk.data.min(initial=0) < 0 else chunk
