"""Null niches. Each function gives, for each cell, the cell whose niches it takes."""

import numpy as np
from scipy.spatial import KDTree

from spide_scverse._arrays import Array, members

SHIFT_SHARE = (0, 1)


def shift_on_torus(rng: np.random.Generator, xy: Array, section: Array) -> Array:
    """Slide each section's niches around its bounding box, which keeps their smoothness."""
    donor = np.arange(len(xy))
    for rows in members(section):
        extent = xy[rows].max(0) + 1e-6
        shifted = (xy[rows] + extent * rng.uniform(*SHIFT_SHARE, 2)) % extent
        donor[rows] = rows[KDTree(xy[rows], balanced_tree=False).query(shifted)[1]]
    return donor


def permute_within(rng: np.random.Generator, groups: Array) -> Array:
    """Permute positions within groups."""
    donor = np.empty(len(groups), int)
    donor[np.argsort(groups, kind="stable")] = np.lexsort((rng.random(len(groups)), groups))
    return donor
