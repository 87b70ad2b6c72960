"""Signed distances from cells to a structure: negative inside it, and capped."""

import numpy as np
import shapely
from scipy.spatial import KDTree

from spide_scverse._arrays import Array, chunks

# Lines are cut into segments of at most this share of their extent, so that few corners can be the nearest.
SEGMENTS_ACROSS = 2000
# Bounds the memory.
CELLS_PER_CHUNK = 2**14


def to_cells(xy: Array, is_inside: Array, cap: float) -> Array:
    """From a cell outside to the nearest inside, and from one inside to the nearest outside."""
    distance = np.empty(len(xy))
    for own, sign in ((is_inside, -1), (~is_inside, 1)):
        distance[own] = sign * KDTree(xy[~own]).query(xy[own], distance_upper_bound=cap)[0].clip(max=cap)
    return distance


def to_shapes(xy: Array, shapes: Array, cap: float) -> Array:
    """To the outline of the polygons' union, or to the nearest line or point outside it."""
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shapes, method="structure")))
    has_area = shapely.get_dimensions(parts) == 2
    area = shapely.union_all(parts[has_area])
    shapely.prepare(area)
    outline, is_inside = shapely.get_rings(shapely.get_parts(area)), shapely.contains_xy(area, *xy.T)
    distance = np.empty(len(xy))
    distance[is_inside] = -_to_nearest(xy[is_inside], outline, cap)
    distance[~is_inside] = _to_nearest(xy[~is_inside], np.append(outline, parts[~has_area]), cap)
    return distance


def _to_nearest(xy: Array, shapes: Array, cap: float) -> Array:
    """Exact, and many times quicker than shapely's search.

    The nearest point of a line is a corner, or at a right angle from the cell and within half a segment of a corner. So
    only the segments at the nearest few corners need be measured.
    """
    distance = np.full(len(xy), cap, float)
    if len(shapes) == 0:
        return distance
    step = np.ptp(shapely.get_coordinates(shapes), 0).max() / SEGMENTS_ACROSS + 1e-9
    corners, owner = shapely.get_coordinates(shapely.segmentize(shapes, step), return_index=True)
    onward = np.diff(corners, axis=0) * (np.diff(owner) == 0)[:, None]
    sides = np.stack([np.pad(onward, ((0, 1), (0, 0))), -np.pad(onward, ((1, 0), (0, 0)))], 1)
    tree = KDTree(corners, balanced_tree=False)
    for part in chunks(len(xy), CELLS_PER_CHUNK):
        cells, n_corners = np.arange(part.start, part.stop), 2
        while len(cells):
            reach, found = tree.query(xy[cells], n_corners, distance_upper_bound=np.hypot(cap, step))
            found %= len(corners)
            offset, side = (xy[cells, None] - corners[found])[:, :, None], sides[found]
            along = (np.vecdot(offset, side) / np.vecdot(side, side).clip(1e-300)).clip(0, 1)
            distance[cells] = np.linalg.norm(offset - along[..., None] * side, axis=-1).min((1, 2), initial=cap)
            cells, n_corners = cells[reach[:, -1] < np.hypot(distance[cells], step / 2)], 4 * n_corners
    return distance
