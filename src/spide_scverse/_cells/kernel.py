"""Gaussian kernel sums around each cell: of the cells of each type, or of what they express.

A Gaussian is the convolution of two narrower ones, so cells are spread onto a grid and gathered back from it. The cost
is linear in the cells and the same at every bandwidth.
"""

from itertools import product
from typing import Literal

import numpy as np
import torch
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.special import ndtr
from torch import Tensor
from torch.nn.functional import embedding_bag

from spide_scverse._arrays import Array, bounds, chunks, group_codes, members
from spide_scverse._run.threads import largest_first

Edge = Literal["diggle", "uniform", "none"]

# Grid step in bandwidths, and nodes that a cell reaches along each axis: together a relative error below 2e-5.
STEP = 0.6
WINDOW = 12
# Nodes along a side, and cells and niches at a time: all bound the memory, whatever the section's size.
PATCH = 256
CELLS_PER_CHUNK = 1024
NICHES_PER_GRID = 64
# Up to here, all the pairs of cells cost less than the grid.
FEW_CELLS = 256


def kernel_sums(xy: Array, section: Array, amounts: Array, sigmas: list[float], edge: Edge, n_jobs: int) -> list[Array]:
    """`section_niches` of every section at each bandwidth. Cells of a negative section get NaN."""
    sums = {sigma: np.full(amounts.shape, np.nan, np.float32) for sigma in sigmas}

    def fill(job: tuple[Array, float, slice]) -> None:
        rows, sigma, niches = job
        sums[sigma][rows, niches] = section_niches(xy[rows], amounts[rows, niches], sigma, edge)

    jobs = product(members(section), sigmas, chunks(amounts.shape[1], NICHES_PER_GRID))
    largest_first(fill, list(jobs), n_jobs, lambda job: len(job[0]))
    return list(sums.values())


def section_niches(xy: Array, amounts: Array, sigma: float, edge: Edge) -> Array:
    """Kernel sums in one section, of the `amounts` (cells, niches) that each cell gives to each niche."""
    xy = (xy - bounds(xy)[0]) / sigma
    inside = _share_inside(xy)
    mass = amounts * (0.5 / inside[:, None] if edge == "diggle" else np.float64(0.5))
    sums = np.exp(-0.5 * cdist(xy, xy, "sqeuclidean")) @ mass if len(xy) <= FEW_CELLS else _by_patch(xy / STEP, mass)
    return sums / inside[:, None] if edge == "uniform" else sums


def _by_patch(position: Array, mass: Array) -> Array:
    sums = np.empty(mass.shape)
    patches = members(group_codes(*(position // PATCH).astype(int).T))
    tree = KDTree(position) if len(patches) > 1 else None
    for targets in patches:
        sources = targets
        if tree is not None:
            middle = (position[targets[0]] // PATCH + 0.5) * PATCH
            sources = np.array(tree.query_ball_point(middle, PATCH / 2 + WINDOW, p=np.inf))
        sums[targets] = _through_grid(position[sources], mass[sources], position[targets])
    return sums


def _share_inside(xy: Array) -> Array:
    # A lone cell or a row of cells has a box with no area, so a box is at least a tenth of a bandwidth wide.
    extent = bounds(xy)[1]
    margin = (0.1 - extent).clip(0) / 2
    return (ndtr(extent + margin - xy) - ndtr(-margin - xy)).prod(1)


def _through_grid(sources: Array, mass: Array, targets: Array) -> Array:
    low, high = bounds(sources)
    corner, n_niches = np.floor(low), mass.shape[1]
    width, height = (high - corner).astype(int) + WINDOW
    grid, (niche, cell) = np.zeros((n_niches, width * height)), np.nonzero(mass.T != 0)
    for part in chunks(len(cell), CELLS_PER_CHUNK):
        first_node = (niche[part] - niche[part.start]) * grid.shape[1]
        nodes, weights = _stencil(sources.take(cell[part], 0) - corner, height, first_node)
        reached = grid[niche[part.start] : niche[part.stop - 1] + 1].ravel()
        starts = np.arange(0, nodes.numel() + 1, WINDOW**2, dtype=np.int32)
        spread = weights.double().numpy().ravel(), nodes.numpy().ravel(), starts
        reached += sparse.csc_array(spread, (len(reached), len(nodes))) @ mass[cell[part], niche[part]]
    sums, by_node = np.empty((len(targets), n_niches)), torch.from_numpy(grid.T.astype(np.float32, order="C"))
    for part in chunks(len(targets), CELLS_PER_CHUNK):
        nodes, weights = _stencil(targets[part] - corner, height)
        sums[part] = embedding_bag(nodes, by_node, mode="sum", per_sample_weights=weights).numpy()
    return sums * (2 * STEP**2 / np.pi)


def _stencil(position: Array, height: int, first_node: Array | int = 0) -> tuple[Tensor, Tensor]:
    """The grid nodes around each point and their half-variance Gaussian weights, both (points, WINDOW²)."""
    first, offset = position.astype(int), torch.arange(WINDOW, dtype=torch.int32)
    distance = torch.from_numpy(position - first).float()[..., None] + (WINDOW // 2 - 1 - offset)
    along = distance.square_().mul_(-(STEP**2) / np.log(2)).exp2_()
    corner = torch.from_numpy(first[:, 0] * height + first[:, 1] + first_node).int()
    nodes = corner[:, None] + (offset[:, None] * int(height) + offset).flatten()
    return nodes, (along[:, 0, :, None] * along[:, 1, None]).flatten(1)
