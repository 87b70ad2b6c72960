"""Gaussian kernel counts of each cell type around each cell.

A Gaussian is the convolution of two narrower ones, so cells are spread onto a grid and gathered back from it. The cost
is linear in the cells and the same at every bandwidth.
"""

from itertools import product
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.special import ndtr

from spide_scverse._arrays import Array, bounds, chunks, group_codes, members
from spide_scverse._run.threads import largest_first

Edge = Literal["diggle", "uniform", "none"]

# Grid step in bandwidths, and nodes that a cell reaches along each axis: together a relative error below 2e-5.
STEP = 0.6
WINDOW = 12
# Nodes along a side, and cells at a time: both bound the memory, whatever the section's size.
PATCH = 256
CELLS_PER_CHUNK = 1024
# Up to here, all the pairs of cells cost less than the grid.
FEW_CELLS = 256


def kernel_counts(
    xy: Array, section: Array, niche: Array, n_niches: int, sigmas: list[float], edge: Edge, n_jobs: int
) -> list[Array]:
    """`section_niches` of every section at each bandwidth. Cells of a negative section get NaN."""
    counts = {sigma: np.full((len(xy), n_niches), np.nan, np.float32) for sigma in sigmas}

    def fill(job: tuple[Array, float]) -> None:
        rows, sigma = job
        counts[sigma][rows] = section_niches(xy[rows], niche[rows], n_niches, sigma, edge)

    largest_first(fill, list(product(members(section), sigmas)), n_jobs, lambda job: len(job[0]))
    return list(counts.values())


def section_niches(xy: Array, niche: Array, n_niches: int, sigma: float, edge: Edge) -> Array:
    """Kernel counts (cells, niches) in one section, where `niche` is the column that each cell counts towards."""
    xy = (xy - bounds(xy)[0]) / sigma
    inside = _share_inside(xy)
    mass = 0.5 / inside if edge == "diggle" else np.full(len(xy), 0.5)
    if len(xy) <= FEW_CELLS:
        counts = np.exp(-0.5 * cdist(xy, xy, "sqeuclidean")) @ ((niche[:, None] == np.arange(n_niches)) * mass[:, None])
    else:
        counts = _by_patch(xy / STEP, niche, mass, n_niches)
    return counts / inside[:, None] if edge == "uniform" else counts


def _by_patch(position: Array, niche: Array, mass: Array, n_niches: int) -> Array:
    counts = np.empty((len(position), n_niches))
    patches = members(group_codes(*(position // PATCH).astype(int).T))
    tree = KDTree(position) if len(patches) > 1 else None
    for targets in patches:
        sources = targets
        if tree is not None:
            middle = (position[targets[0]] // PATCH + 0.5) * PATCH
            sources = np.array(tree.query_ball_point(middle, PATCH / 2 + WINDOW, p=np.inf))
        counts[targets] = _through_grid(position[sources], niche[sources], mass[sources], position[targets], n_niches)
    return counts


def _share_inside(xy: Array) -> Array:
    # A lone cell or a row of cells has a box with no area, so a box is at least a tenth of a bandwidth wide.
    extent = bounds(xy)[1]
    margin = (0.1 - extent).clip(0) / 2
    return (ndtr(extent + margin - xy) - ndtr(-margin - xy)).prod(1)


def _through_grid(sources: Array, niche: Array, mass: Array, targets: Array, n_niches: int) -> Array:
    low, high = bounds(sources)
    corner = np.floor(low)
    width, height = (high - corner).astype(int) + WINDOW
    grid = np.zeros(width * height * n_niches)
    for part in chunks(len(sources), CELLS_PER_CHUNK):
        nodes, weights = _stencil(sources[part] - corner, height)
        nodes *= n_niches
        nodes += niche[part, None]
        grid += _by_point(nodes, weights, len(grid)).T @ mass[part]
    counts = np.empty((len(targets), n_niches))
    for part in chunks(len(targets), CELLS_PER_CHUNK):
        gather = _by_point(*_stencil(targets[part] - corner, height), width * height)
        counts[part] = gather @ grid.reshape(-1, n_niches)
    return counts * (2 * STEP**2 / np.pi)


def _by_point(nodes: Array, weights: Array, n_nodes: int) -> sparse.csr_array:
    starts = np.arange(0, nodes.size + 1, WINDOW**2, dtype=nodes.dtype)
    return sparse.csr_array((weights.ravel(), nodes.ravel(), starts), shape=(len(nodes), n_nodes))


def _stencil(position: Array, height: int) -> tuple[Array, Array]:
    """The grid nodes around each point and their half-variance Gaussian weights, both (points, WINDOW²)."""
    first, offset = position.astype(np.int32), np.arange(WINDOW, dtype=np.int32)
    along = np.exp(-((((position - first)[..., None] + (WINDOW // 2 - 1) - offset) * STEP) ** 2))
    nodes = (first[:, :1] * int(height) + first[:, 1:]) + (offset[:, None] * int(height) + offset).ravel()
    return nodes, np.einsum("ci,cj->cij", along[:, 0], along[:, 1]).reshape(len(position), -1)
