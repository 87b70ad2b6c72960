"""The lie of the tissue: cell spacing, islands within a section, and sections that touch."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from spide_scverse._arrays import Array, bounds, group_codes, per_group, stable_order

# A smaller piece is debris, and a narrower gap is a vessel or a tear.
MIN_ISLAND_CELLS = 50
MIN_GAP_UM = 50
MIN_GAP_SPACINGS = 6
# A section touches one of so many nearest, if any, unless dozens of slides share their coordinates.
SECTIONS_AROUND = 64


def cell_spacing(xy: Array) -> Array:
    """The quartiles of the distance to the nearest other position, or NaN where there is one position only."""
    ordered = xy.take(stable_order(xy[:, 0], xy[:, 1]), 0)
    distinct = ordered[np.append(True, np.diff(ordered[:, 0]).astype(bool) | np.diff(ordered[:, 1]).astype(bool))]
    if len(distinct) < 2:
        return np.full(3, np.nan)
    tree = KDTree(distinct, balanced_tree=False)
    distances = np.sort(tree.query(distinct[:: len(distinct) // 1000 + 1], 2)[0][:, 1])
    return distances[len(distances) * np.arange(1, 4) // 4]


def islands(xy: Array, spacing: float) -> Array:
    """Number the pieces of one section that empty squares separate. Debris joins the nearest piece."""
    if len(xy) < 2 * MIN_ISLAND_CELLS:
        return np.zeros(len(xy), int)
    square = ((xy - bounds(xy)[0]) // np.fmax(MIN_GAP_UM, MIN_GAP_SPACINGS * spacing)).astype(int)
    square_of_cell = group_codes(*square.T)
    occupied = square[per_group(square_of_cell, np.arange(len(xy)))]
    pairs = KDTree(occupied).query_pairs(1.5, output_type="ndarray")
    links = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(occupied),) * 2)
    piece = connected_components(links, directed=False)[1][square_of_cell]
    large = np.bincount(piece) >= MIN_ISLAND_CELLS
    if large.sum() < 2:
        return np.zeros(len(xy), int)
    kept = large[piece]
    piece[~kept] = piece[kept][KDTree(xy[kept]).query(xy[~kept])[1]]
    return group_codes(piece)


def touching_sections(xy: Array, cells: list[Array], spacing: float) -> Array:
    """Which sections, given by their cells, lie edge to edge with another. Those that overlap have separate frames."""
    low, high = np.stack([bounds(xy.take(rows, 0)) for rows in cells], 1)
    area, near = (high - low).prod(1), 3 * spacing
    touching, middle = np.zeros(len(cells), bool), (low + high) / 2
    nearest = KDTree(middle).query(middle, range(1, min(SECTIONS_AROUND, len(cells)) + 1))[1]
    overlap = np.minimum(high[nearest], high[:, None]) - np.maximum(low[nearest], low[:, None])
    beside = (overlap.min(2) > -near) & (overlap.clip(0).prod(2) < 0.15 * np.minimum(area[nearest], area[:, None]))
    for a, b in zip(np.nonzero(beside)[0].tolist(), nearest[beside].tolist(), strict=True):
        if not (touching[a] and touching[b]):
            distance = KDTree(xy[cells[b]]).query(xy[cells[a]], distance_upper_bound=near)[0]
            touching[[a, b]] |= np.isfinite(distance).sum() >= 10
    return touching
