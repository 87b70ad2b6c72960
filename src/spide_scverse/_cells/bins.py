"""Adjusted expression in bins of one column, for plots."""

import numpy as np

from spide_scverse._arrays import Array, members

# Enough to show a curve, with a few cells in each.
BINS = 5


def adjusted_bins(columns: Array, own: int, own_slopes: Array, response: Array, weight: Array, unit: Array) -> Array:
    """Each unit's cells in bins of one column (units, bins, 2): its centred mean, and that of the response.

    The response is less the unit's fitted slopes on the other columns, and less its `own_slopes` on this one.
    """
    bins = np.full((len(own_slopes), BINS, 2), np.nan)
    for number, rows in enumerate(members(unit)):
        w = weight[rows] + 1e-12
        centred = columns[rows] - np.average(columns[rows], 0, w)
        slopes = np.linalg.solve(centred.T * w @ centred + np.eye(centred.shape[1]), centred.T * w @ response[rows])
        slopes[own] = own_slopes[number]
        y = response[rows] - centred @ slopes
        points = np.column_stack([centred[:, own], y - np.average(y, weights=w)])
        for rank, part in enumerate(filter(len, np.array_split(np.argsort(columns[rows, own]), BINS))):
            bins[number, rank] = np.average(points[part], 0, w[part])
    return bins
