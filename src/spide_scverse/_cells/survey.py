"""Two passes over all the counts, for what a block of genes cannot know: library sizes, depths and type profiles."""

from typing import Any

import numpy as np
import torch
from scipy import sparse

from spide_scverse._arrays import Array, membership
from spide_scverse._model import Counts

type Piece = Array | sparse.csr_array


def libraries(counts: Counts, is_gene: Array) -> Array:
    """Each cell's sum of absolute values over the genes in a mask, or in each column of masks."""
    library = np.zeros((counts.shape[0], *is_gene.shape[1:]))
    for cells, sums in counts.map(
        lambda cells, genes, piece: (cells, _magnitudes(piece) @ is_gene[genes].astype(float))
    ):
        library[cells] += sums
    return library


def balanced_libraries(counts: Counts, is_gene: Array) -> Array:
    """With each gene over its mean plus 1, so that no one bright channel sets them."""
    group = np.zeros(counts.shape[0], int)
    mean = libraries_and_totals(counts, is_gene, group, 1, group)[1][0] / len(group)
    return libraries(counts, is_gene / (mean + 1))


def libraries_and_totals(
    counts: Counts, is_gene: Array, group: Array, n_groups: int, section: Array
) -> tuple[Array, Array, Array]:
    """With the total counts (groups, genes), and whether each section has each gene. A negative code is none."""
    seen = np.zeros((section.max() + 2, counts.shape[1]), bool)

    def add_up(cells: slice, genes: slice, piece: Piece) -> tuple[Any, ...]:
        piece = _in_float64(piece)
        sizes = _magnitudes(piece)
        sums = _group_sums(piece, group[cells]), _group_sums(sizes, section[cells])
        return cells, genes, sizes @ is_gene[genes].astype(float), *sums

    library, totals = np.zeros(counts.shape[0]), np.zeros((n_groups + 1, counts.shape[1]))
    for cells, genes, sizes, (groups, by_group), (sections, by_section) in counts.map(add_up):
        library[cells] += sizes
        totals[groups, genes] += by_group
        seen[sections, genes] |= by_section > 0
    return library, totals[:-1] * is_gene, seen[:-1]


def depths_and_detection(counts: Counts, cell_type: Array, gene_weights: Array) -> tuple[Array, Array, Array]:
    """Each cell's counts weighted by its type's `gene_weights`; each type's totals; and its cells with a count."""

    weights = np.vstack([gene_weights, np.zeros(counts.shape[1])])
    cell_type = cell_type % len(weights)

    def add_up(cells: slice, genes: slice, piece: Piece) -> tuple[Any, ...]:
        by_type = _sparse_by_type if sparse.issparse(piece) else _dense_by_type
        return cells, genes, *by_type(_magnitudes(_in_float64(piece)), cell_type[cells], weights[:, genes])

    depth, (totals, n_detected) = np.zeros(counts.shape[0]), np.zeros((2, *weights.shape))
    for cells, genes, sums, of_piece, detected in counts.map(add_up):
        depth[cells] += sums
        totals[:, genes] += of_piece
        n_detected[:, genes] += detected
    return depth, totals[:-1], n_detected[:-1]


def _dense_by_type(piece: Array, cell_type: Array, weights: Array) -> tuple[Array, ...]:
    of_type = membership(cell_type, len(weights))
    depth, totals = np.vecdot(piece, weights[cell_type]), of_type @ piece
    return depth, totals, of_type @ np.greater(piece, 0, out=piece)


def _sparse_by_type(piece: sparse.csr_array, cell_type: Array, weights: Array) -> tuple[Array, ...]:
    """Each type gets columns of its own, so one product weights them all."""
    column = (cell_type * piece.shape[1]).astype(piece.indices.dtype).repeat(np.diff(piece.indptr)) + piece.indices
    by_type = sparse.csr_array((piece.data, column, piece.indptr), (piece.shape[0], weights.size))
    depth, totals = by_type @ weights.ravel(), by_type.sum(0)
    by_type.data.fill(1)
    return depth, totals.reshape(weights.shape), by_type.sum(0).reshape(weights.shape)


def _in_float64(piece: Piece) -> Piece:
    """With values of its own. Scipy's `astype` would copy the positions too."""
    if isinstance(piece, np.ndarray):
        return piece.astype(float)
    return sparse.csr_array((piece.data.astype(float), piece.indices, piece.indptr), piece.shape)


def _magnitudes(piece: Piece) -> Piece:
    """Scaled values, which least squares takes, count towards a library by their size. They are never held dense."""
    return abs(piece) if not isinstance(piece, np.ndarray) and piece.data.min(initial=0) < 0 else piece


def _group_sums(piece: Piece, group: Array) -> tuple[Array, Array]:
    if isinstance(piece, np.ndarray):
        present, group = np.unique(group, return_inverse=True)
        return present, membership(group) @ piece
    if (np.diff(group) < 0).any():
        order = group.argsort(kind="stable")
        piece, group = piece[order], group[order]
    present, first = np.unique(group, return_index=True)
    # Entries in the same row and column are added up.
    merged = piece.data, piece.indices, np.append(piece.indptr[first], piece.indptr[-1:])
    return present, sparse.csr_array(merged, (len(present), piece.shape[1])).toarray()


def sums_of_runs(values: Array, group: Array) -> Array:
    """Sum the rows within ascending groups."""
    parts = torch.from_numpy(values).split(np.bincount(group).tolist())
    return torch.stack([part.sum(0, dtype=torch.float32) for part in parts]).double().numpy()
