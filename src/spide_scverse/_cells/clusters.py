"""Compact clusters of cells, by k-means on their coordinates."""

import numpy as np

from spide_scverse._arrays import Array, group_codes, members

# More would not move the centres.
MAX_CELLS_FITTED = 20_000


def spatial_clusters(rng: np.random.Generator, xy: Array, group: Array, n_clusters: Array | int) -> Array:
    """Cut each group into its number of clusters, numbered in ascending order of group. A negative group has none."""
    from sklearn.cluster import KMeans

    cluster, first = np.full(len(xy), -1), 0
    for rows, n in zip(members(group), np.broadcast_to(n_clusters, group.max() + 1), strict=True):
        if len(rows) == 0:
            continue
        # Distinct positions, in an order and on a scale of their own: neither the cells' order nor the units matter.
        own = ((xy[rows] - xy[rows].min(0)) / max(np.ptp(xy[rows], axis=0).max(), 1e-300)).round(6)
        distinct, label = np.unique(own[:, 0] + 1j * own[:, 1], return_inverse=True)
        if n < len(distinct):
            points = distinct.view(float).reshape(-1, 2)
            fitted = rng.permutation(points)[:MAX_CELLS_FITTED]
            label = group_codes(KMeans(n, n_init=1, random_state=rng.integers(2**31)).fit(fitted).predict(own))
        cluster[rows] = first + label
        first += int(label.max()) + 1
    return cluster
