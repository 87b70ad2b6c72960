"""The nulls that move niches between cells."""

import numpy as np
from scipy.spatial import KDTree

from spide_scverse._arrays import Array, members, permute_within


def shift_on_torus(rng: np.random.Generator, xy: Array, section: Array) -> Array:
    """For each cell, the cell whose niches it takes when each section slides around its bounding box.

    Every shift is equally likely. Without the short ones, the shifted niches would oppose the tissue's large-scale
    anatomy in every section alike, which the pooled test finds.
    """
    donor = np.arange(len(xy))
    for rows in members(section):
        extent = xy[rows].max(0) + 1e-6
        shifted = (xy[rows] + extent * rng.random(2)) % extent
        donor[rows] = rows[KDTree(xy[rows], balanced_tree=False).query(shifted)[1]]
    return donor


def shuffle_within(rng: np.random.Generator, xy: Array, group: Array) -> Array:
    """For each cell, a random donor from its group. The draw does not depend on the order of the cells."""
    order = np.lexsort((*xy.T, group))
    donor = np.empty_like(order)
    donor[order] = order[permute_within(rng, group[order])]
    return donor
