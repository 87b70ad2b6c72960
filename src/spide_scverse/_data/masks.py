"""The centroids of a segmentation mask, a chunk at a time: a whole slide's would not fit in memory."""

from typing import Any

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, chunks

PIXELS_AT_ONCE = 2**20


def label_centroids(element: Any) -> pd.DataFrame:
    """A row per label of a SpatialData labels element, and a column per axis, in the element's own coordinates."""
    from dask.array.core import slices_from_chunks

    mask = next(iter(element["scale0"].values())) if hasattr(element, "children") else element
    sums = []
    for where in slices_from_chunks(mask.data.chunks):
        pixels = mask.data[where].compute()
        *planes, y, x = (mask[axis].to_numpy()[part] for axis, part in zip(mask.dims, where, strict=True))
        for rows in chunks(len(y), PIXELS_AT_ONCE * len(y) // pixels.size):
            sums.append(_sums(pixels[..., rows, :], [*planes, y[rows], x]))
    total = pd.concat(sums).groupby(level=0).sum()
    return total.iloc[:, 1:].div(total[0], axis=0).set_axis(list(mask.dims), axis=1)


def _sums(pixels: Array, coordinates: list[Array]) -> pd.DataFrame:
    """Each label's pixels, and the sums of their coordinates, from its runs along the last axis."""
    begins = np.ones(pixels.shape, bool)
    begins[..., 1:] = pixels[..., 1:] != pixels[..., :-1]
    first = np.flatnonzero(begins)
    length, label = np.diff(first, append=pixels.size), pixels.ravel()[first]
    ends = (np.unravel_index(at, pixels.shape) for at in (first, first + length - 1))
    middles = [(along[start] + along[end]) / 2 for along, start, end in zip(coordinates, *ends, strict=True)]
    runs = pd.DataFrame(np.column_stack([np.ones(len(first)), *middles]) * length[:, None], label)
    return runs[label != 0].groupby(level=0).sum()
