"""Array helpers that every layer shares."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

Array = NDArray[Any]


def group_codes(*keys: Array) -> Array:
    """Number the distinct combinations of integer keys from 0, in lexical order."""
    codes, n_codes = np.zeros(len(keys[0]), np.int64), 1
    for key in keys:
        least = int(key.min(initial=0))
        n_values = int(key.max(initial=0)) + 1 - least
        codes, n_codes = codes * n_values + key - least, n_codes * n_values
        if n_codes > len(codes):
            codes, distinct = pd.factorize(codes, sort=True)
            n_codes = len(distinct)
    return (np.bincount(codes).astype(bool).cumsum() - 1).take(codes)


def members(groups: Array, n_groups: int = 0) -> list[Array]:
    """The ascending positions in each group. A negative code belongs to none."""
    order = by_group(groups)
    sizes = np.bincount(groups + 1, minlength=n_groups + 1)
    return np.split(order, np.cumsum(sizes)[:-1])[1:]


def stable_order(values: Array, *tie_breakers: Array) -> Array:
    """As numpy's stable sorts, which are several times as slow where ties are few. The last tie breaker counts most."""
    order = values.argsort()
    ordered = values[order]
    is_tie = ordered[1:] == ordered[:-1]
    tied = np.flatnonzero(np.append(is_tie, False) | np.append(False, is_tie))
    among = order[tied]
    order[tied] = among[np.lexsort((among, *(key[among] for key in tie_breakers), ordered[tied]))]
    return order


def by_group(groups: Array, order: Array | None = None) -> Array:
    """Positions in ascending groups, and otherwise in this order. Numpy sorts narrow integers in linear time."""
    order = np.arange(len(groups)) if order is None else order
    own = groups[order]
    return order[own.astype(np.min_scalar_type(-1 - int(own.max(initial=0)))).argsort(kind="stable")]


def membership(groups: Array, n_groups: int = 0) -> sparse.csc_array:
    """The groups-by-items indicator matrix."""
    parts = np.ones(len(groups)), groups, np.arange(len(groups) + 1)
    return sparse.csc_array(parts, shape=(groups.max(initial=n_groups - 1) + 1, len(groups)))


def group_means(groups: Array, values: Array) -> Array:
    """The mean row of a matrix in each group."""
    return membership(groups) @ values / np.bincount(groups).clip(1)[:, None]


def centred_within(groups: Array, values: Array) -> Array:
    """Each row less the mean row of its group."""
    return values - group_means(groups, values).take(groups, 0)


def bounds(points: Array) -> tuple[Array, Array]:
    """The least and the greatest of each coordinate. Numpy is ten times slower down a few columns than along rows."""
    by_axis = np.ascontiguousarray(points.T)
    return by_axis.min(1), by_axis.max(1)


def shares(totals: Array) -> Array:
    """Each value's share of its row."""
    return totals / totals.sum(-1, keepdims=True).clip(1e-9)


def per_group(groups: Array, values: Array) -> Array:
    """The value of each group, for values that are constant within groups."""
    out = np.zeros(groups.max() + 1, values.dtype)
    out[groups] = values
    return out


def permute_within(rng: np.random.Generator, groups: Array) -> Array:
    """A random permutation of positions within groups."""
    donor = np.empty(len(groups), int)
    donor[by_group(groups)] = by_group(groups, rng.random(len(groups)).argsort())
    return donor


def take(values: Array, ascending: Array, axis: int) -> Array:
    """As numpy's, but a view where the positions are a run."""
    if len(ascending) and ascending[-1] - ascending[0] == len(ascending) - 1:
        return values[(slice(None),) * axis + (slice(ascending[0], ascending[-1] + 1),)]
    return values.take(ascending, axis, mode="wrap")


def chunks(n: int, size: int) -> list[slice]:
    """Cut `range(n)` into the fewest slices of at most `size`, as even as can be."""
    count = -(-n // max(size, 1))
    return [slice(n * i // count, n * (i + 1) // count) for i in range(count)]


def join[Record: Any](records: Sequence[Record], how: Any = np.concatenate, axis: int = 0) -> Record:
    """Concatenate or stack dataclasses of arrays, field by field."""
    first = records[0]
    return type(first)(*(how([getattr(record, field.name) for record in records], axis) for field in fields(first)))


def labelled(codes: Array, names: Sequence[str]) -> pd.Categorical:
    """A negative code has no label."""
    return pd.Categorical.from_codes(codes, pd.Index(names))


def middle(items: Sequence[Any]) -> int:
    """The position of the middle item, or of the earlier of two."""
    return (len(items) - 1) // 2


def cross_table(row: Array, column: Array, values: Array, shape: tuple[int, int]) -> Array:
    """Sum the values by two codes. A negative code is none."""
    kept = (row >= 0) & (column >= 0)
    return np.bincount((row * shape[1] + column)[kept], values[kept], shape[0] * shape[1]).reshape(shape)


def each_field[Record: Any](record: Record, function: Callable[[Any], Any]) -> Record:
    """A dataclass of arrays, with a function applied to each."""
    return type(record)(**{field.name: function(getattr(record, field.name)) for field in fields(record)})
