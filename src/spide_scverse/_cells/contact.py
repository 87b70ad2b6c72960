"""Which cells touch which: the transcripts that segmentation could hand to each cell."""

import numpy as np
from scipy.spatial import KDTree

from spide_scverse._arrays import Array, group_means, members
from spide_scverse._run.threads import largest_first

NEIGHBOURS = 8
MAX_LIBRARY_OVER_MEDIAN = 30


def reach(xy: Array, section: Array, cell_type: Array, library: Array, n_types: int, n_jobs: int = 1) -> Array:
    """Transcripts within reach of each cell, by the type that holds them (cells, types).

    Each cell shares its library out over its nearest neighbours. Cells of a negative section take no part.
    """
    out = np.zeros((len(xy), n_types), np.float32)

    def fill(rows: Array) -> None:
        # A fixed order settles ties between neighbours, whatever order the cells came in.
        rows = rows[np.lexsort((library[rows], cell_type[rows], *xy[rows].T))]
        out[rows] = _in_section(xy[rows], cell_type[rows], library[rows], n_types)

    largest_first(fill, [rows for rows in members(section) if len(rows) > NEIGHBOURS and library[rows].any()], n_jobs)
    return out


def _in_section(xy: Array, cell_type: Array, library: Array, n_types: int) -> Array:
    distance, near = KDTree(xy, balanced_tree=False).query(xy, NEIGHBOURS + 1)
    share = np.exp(-0.5 * (distance / max(np.median(distance[:, 3]), 1e-9)) ** 2)
    share[near == np.arange(len(xy))[:, None]] = 0
    size = np.minimum(library, MAX_LIBRARY_OVER_MEDIAN * np.median(library[library > 0]))
    share *= (size / (share.sum(1) + 0.1))[:, None]
    target = near * n_types + cell_type[:, None]
    received = np.bincount(target.ravel(), share.ravel(), len(xy) * n_types).reshape(-1, n_types)
    # Cells that share a position are tied as neighbours, so they share what they receive.
    position = np.append(0, np.diff(xy, axis=0).any(1).cumsum())
    return group_means(position, received)[position]
