"""How much each two types neighbour each other, and how much they would if the labels were shuffled."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from spide_scverse._arrays import Array, chunks, membership
from spide_scverse._cells.kernel import NICHES_PER_GRID, section_niches

# The mean kernel sum over the other cells. Below this, the error of the kernel's grid is a visible part of it.
MIN_NEIGHBOURS = 0.05


@dataclass(frozen=True)
class Neighbours:
    """Kernel sums over the pairs of distinct cells, each (..., types, types). They add up over sections."""

    observed: Array
    expected: Array  # the exact mean over all shuffles
    variance: Array  # over shuffles, roughly, and without what comes of a type drawing the more crowded places

    @classmethod
    def of(cls, xy: Array, weights: sparse.csr_array, stratum: Array, sigma: float) -> Self:
        """In one piece of tissue, whose rows of `weights` (cells, types) are shuffled within each `stratum`."""
        (n_cells, n_types), in_stratum, sizes = weights.shape, membership(stratum), np.bincount(stratum)
        columns = sparse.hstack([weights, in_stratum.T, np.ones((n_cells, 1))], "csc")
        pairs = np.empty((columns.shape[1],) * 2)
        for part in chunks(len(pairs), NICHES_PER_GRID):
            sums = _over_others(xy, columns[:, part].toarray(), sigma)
            pairs[:, part] = columns.T @ sums
        around, links = sums[:, -1], pairs[n_types:-1, n_types:-1]
        if around.mean() < MIN_NEIGHBOURS:
            return cls(*np.zeros((3, n_types, n_types)))
        mean = (in_stratum @ weights).toarray() / sizes[:, None]

        def scatter(factor: Array) -> Array:
            """The labels' sums of squares and products within strata, with a factor on each stratum."""
            return np.asarray(weights.T @ (weights * factor[stratum, None]) - (mean.T * factor * sizes) @ mean)

        # A label that one cell has drawn is not left for its neighbour.
        expected = mean.T @ links @ mean - scatter(links.diagonal() / (sizes * (sizes - 1)).clip(1))
        spread = scatter(np.full(len(sizes), 1 / n_cells)).diagonal().round(12)
        squares = _over_others(xy, np.ones((n_cells, 1)), sigma / np.sqrt(2)).sum() / 2
        variance = max(squares - around.mean() ** 2 - 2 * around.var(), 0) * np.outer(spread, spread)
        return cls(pairs[:n_types, :n_types].clip(0), expected, variance)


def _over_others(xy: Array, amounts: Array, sigma: float) -> Array:
    """Shuffles keep the section's shape, so its edge needs no correction."""
    return section_niches(xy, amounts, sigma, "none") - amounts / 2
