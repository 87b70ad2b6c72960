"""Which cells touch which: the transcripts that segmentation could hand to each cell."""

import numpy as np
from scipy.spatial import KDTree

from spide_scverse._arrays import Array, group_means, members

NEIGHBOURS = 8
MAX_LIBRARY_OVER_MEDIAN = 30


def reach(xy: Array, section: Array, cell_type: Array, library: Array, n_types: int) -> Array:
    """Transcripts within reach of each cell, by the type that holds them (cells, types).

    Each cell shares its library out over its nearest neighbours. Cells of a negative section take no part.
    """
    out = np.zeros((len(xy), n_types), np.float32)
    for rows in members(section):
        if len(rows) <= NEIGHBOURS or not library[rows].any():
            continue
        # A fixed order settles ties between neighbours, whatever order the cells came in.
        rows = rows[np.lexsort((library[rows], cell_type[rows], *xy[rows].T))]
        distance, near = KDTree(xy[rows], balanced_tree=False).query(xy[rows], NEIGHBOURS + 1)
        share = np.exp(-0.5 * (distance / max(np.median(distance[:, 3]), 1e-9)) ** 2)
        share[near == np.arange(len(rows))[:, None]] = 0
        size = library[rows]
        size = np.minimum(size, MAX_LIBRARY_OVER_MEDIAN * np.median(size[size > 0]))
        share *= (size / (share.sum(1) + 0.1))[:, None]
        target = near * n_types + cell_type[rows, None]
        received = np.bincount(target.ravel(), share.ravel(), len(rows) * n_types).reshape(-1, n_types)
        # Cells that share a position are tied as neighbours, so they share what they receive.
        position = np.append(0, np.diff(xy[rows], axis=0).any(1).cumsum())
        out[rows] = group_means(position, received)[position]
    return out
