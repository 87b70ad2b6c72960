"""Signed distances from cells to a structure: negative inside it, and capped."""

import numpy as np
import shapely
from scipy.spatial import KDTree

from spide_scverse._arrays import Array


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
    """Lines are cut into their segments, so that a long outline costs each cell the logarithm of its length."""
    corners, owner = shapely.get_coordinates(shapes, return_index=True)
    segments = shapely.linestrings(np.stack([corners[:-1], corners[1:]], 1)[owner[:-1] == owner[1:]])
    tree, distance = (
        shapely.STRtree(np.append(segments, shapes[shapely.get_dimensions(shapes) == 0])),
        np.full(len(xy), cap, float),
    )
    (cells, _), found = tree.query_nearest(shapely.points(xy), cap, return_distance=True, all_matches=False)
    distance[cells] = found.clip(max=cap)
    return distance
