"""Intensities are read as counts that need not be whole, in a unit that each channel's own noise sets.

With a unit u, the variance of a channel is uμ + ψμ², and the solver learns ψ in each type. The unit is in proportion to
the values, so nothing after it can depend on their scale.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from spide_scverse._arrays import Array
from spide_scverse._data.counts import CountReader

# The dim values hold this share of a channel's total. Their spread is mostly noise, and that of the others biology.
DIM_SHARE = 0.1
# Where the dim values may end, over the channel's mean.
EDGES = 2 ** np.arange(-8.25, 24, 0.5)
# Less noise than that of so many counts is lost beside ψμ².
MAX_MEAN = 256
# A logarithm bends values above the first. It gives none above the second.
LOGGED_RANGE = (2.5, 25)
MIN_LINEAR_SKEW = 0.5


@dataclass(frozen=True)
class Channels:
    """What one pass shows of each channel."""

    powers: Array  # (4, channels): the means of the values, their squares, and so on
    largest: Array  # (channels,)
    smallest: float

    @classmethod
    def of(cls, values: CountReader) -> Self:
        def look(_: slice, genes: slice, piece: sparse.csr_array) -> tuple[slice, Array, Array, float]:
            data, top = piece.data.astype(float), np.zeros(piece.shape[1])
            np.maximum.at(top, piece.indices, data)
            return (
                genes,
                np.stack([np.bincount(piece.indices, data**n, len(top)) for n in (1, 2, 3, 4)]),
                top,
                data.min(initial=0),
            )

        powers, largest, smallest = np.zeros((4, values.shape[1])), np.zeros(values.shape[1]), 0.0
        for genes, sums, top, bottom in values.map(look):
            powers[:, genes] += sums
            largest[genes], smallest = np.maximum(largest[genes], top), min(smallest, bottom)
        return cls(powers / values.shape[0], largest, smallest)

    @property
    def skew(self) -> Array:
        """Of the channels that a logarithm would have bent. Each value weighs by its size, so zeros do not count."""
        powers = self.powers[:, self.largest > LOGGED_RANGE[0]]
        mean, square, cube = powers[1:] / powers[0]
        return (cube - 3 * mean * square + 2 * mean**3) / (square - mean**2).clip(1e-9) ** 1.5

    @property
    def could_be_logged(self) -> bool:
        return bool(self.largest.max() < LOGGED_RANGE[1])

    @property
    def look_logged(self) -> bool:
        """Linear intensities have a long upper tail."""
        return self.could_be_logged and len(self.skew) > 0 and bool(np.median(self.skew) < MIN_LINEAR_SKEW)


def units(values: CountReader, mean: Array) -> Array:
    """The variance over the mean, once each channel is cut down to its dim values. For sparse counts it is near 1."""
    scale, n_bins = np.where(mean > 0, mean, 1), len(EDGES) + 1

    def tally(_: slice, genes: slice, piece: sparse.csr_array) -> tuple[slice, Array]:
        relative = piece.data / scale[genes][piece.indices]
        key = piece.indices.astype(int) * n_bins + EDGES.searchsorted(relative)
        return genes, np.stack([np.bincount(key, relative**n, piece.shape[1] * n_bins) for n in range(3)])

    bins = np.zeros((3, len(mean), n_bins))
    for genes, sums in values.map(tally):
        bins[:, genes] += sums.reshape(3, -1, n_bins)
    below = bins.cumsum(2) / values.shape[0]
    last = (below[1] < DIM_SHARE).sum(1).clip(max=len(EDGES) - 1)
    share, total, squares = below[:, np.arange(len(mean)), last]
    above = below[0, :, -1] - share
    dim_mean, dim_square = total + above * EDGES[last], squares + above * EDGES[last] ** 2
    unit = scale * (dim_square / dim_mean.clip(1e-9) - dim_mean).clip(1 / MAX_MEAN)
    # The order of the cells moves the last digits, and a stored fit must find the same counts again.
    return unit.astype(np.float32).astype(float)
