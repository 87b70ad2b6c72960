"""Refuse fields of view or sections that lie over each other under one name.

Cell types mingle too, so a label marks separate layers only if cells ignore their neighbours of other labels: they sit
on top of them, or share a type with them no more often than with distant cells.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_float_dtype
from scipy.spatial import KDTree

from spide_scverse._arrays import Array, group_codes, per_group, permute_within
from spide_scverse._data.obs import column
from spide_scverse._messages import listed

# Where the readers of spatialdata-io and squidpy put CosMx's coordinates on the whole slide.
GLOBAL_KEYS = ("global", "spatial_fov")
NEIGHBOURS = 6
SAMPLED_CELLS = 5000
MIN_PAIRS = 500
# Of neighbours, the share with another label. Pieces of tissue that only border on each other have far fewer.
MIN_MINGLING = 0.25
# Of the pairs within a label, the closest 2% mark a cell's size. Four times as many between labels means overlap.
CLOSEST, MAX_CLOSER_BETWEEN = 0.02, 0.08
# Many columns are tried, and pairs share cells.
MIN_Z = 7


@dataclass(frozen=True)
class Pairs:
    """Neighbours within sections, around a sample of the cells."""

    cells: Array  # the positions in the table of all that take part
    ends: Array  # (2, pairs): positions in `cells`
    distance: Array  # (pairs,)

    @classmethod
    def of(cls, xy: Array, section: Array) -> Self:
        rows = np.flatnonzero(section >= 0)
        apart = 3 * np.ptp(xy[rows]) + 1
        points = xy[rows] + np.outer(section[rows], [apart, 0])
        sampled = np.arange(0, len(rows), min(len(rows) // SAMPLED_CELLS + 1, 20))
        distance, near = KDTree(points, balanced_tree=False).query(points[sampled], NEIGHBOURS + 1, 0, 2, apart / 2)
        first, rank = np.nonzero(np.isfinite(distance) & (near != sampled[:, None]))
        cells, ends = np.unique([sampled[first], near[first, rank]], return_inverse=True)
        return cls(rows[cells], ends.reshape(2, -1), distance[first, rank])

    def agree(self, values: Array) -> Array:
        return values[self.ends[0]] == values[self.ends[1]]


def check_no_overlap(adata: AnnData, xy: Array, section: Array, cell_type: Array | None = None) -> None:
    """A negative section is none."""
    pairs = Pairs.of(xy, section)
    if len(pairs.cells) == 0:
        return
    for name, values in _candidates(adata, section):
        is_named = str(name).lower() == "fov" and _boxes_overlap(xy, section, pd.factorize(values)[0])
        if is_named or _are_layers(*_in_two_levels(pairs, values, xy, section), section, cell_type):
            found = [key for key in GLOBAL_KEYS if key in adata.obsm]
            fix = f"spatial_key={found[0]!r}" if found else f"`spatial_key=` (obsm has {listed(adata.obsm)})"
            layers = "Earlier and later rows of the table" if name is None else f"The levels of obs[{name!r}]"
            raise ValueError(
                f"{layers} lie over each other within a section, as fields of view or sections do when each has its "
                f"own origin. Name the coordinates on the whole slide with {fix}, or tell the sections apart with "
                "`library_key=`."
            )


def _candidates(adata: AnnData, section: Array) -> Iterator[tuple[str | None, pd.Series]]:
    """The columns with labels, any `fov` first. Tables list one field of view after another, so their order is last."""
    for name in sorted(adata.obs.columns, key=lambda name: str(name).lower() != "fov"):
        if str(name).lower() == "fov" or not is_float_dtype(adata.obs[name].dtype):
            yield name, column(adata, name, "obs")
    yield None, pd.Series(section).groupby(section).cumcount() < np.bincount(section + 1)[section + 1] / 2


def _boxes_overlap(xy: Array, section: Array, label: Array) -> bool:
    cells = pd.DataFrame(xy).assign(section=section, label=label)[section >= 0]

    def areas(*by: str) -> pd.Series:
        grouped = cells.groupby(list(by))[[0, 1]]
        return (grouped.max() - grouped.min()).prod(axis=1)

    return bool((areas("section", "label").groupby("section").sum() > 1.5 * areas("section")).any())


def _in_two_levels(pairs: Pairs, values: pd.Series, xy: Array, section: Array) -> tuple[Pairs, Array]:
    """Pairs and their cells' labels. Among many layers few neighbours share one, so two of each section are taken."""
    label = pd.factorize(values.iloc[pairs.cells])[0]
    if pairs.agree(label).mean() > MIN_MINGLING or label.max() > len(label) / 10:
        return pairs, label
    label = pd.factorize(values)[0]
    level = group_codes(section + 1, label + 1)
    rank = pd.Series(np.bincount(level)).groupby(per_group(level, section)).rank("first", ascending=False)
    pairs = Pairs.of(xy, np.where(rank.to_numpy()[level] <= 2, section, -1))
    return pairs, label[pairs.cells]


def _are_layers(pairs: Pairs, label: Array, section: Array, cell_type: Array | None) -> bool:
    same, of_pair = pairs.agree(label), section[pairs.cells[pairs.ends[0]]]
    mingled = np.bincount(of_pair, ~same)[of_pair] > MIN_MINGLING * np.bincount(of_pair)[of_pair]
    within, between = mingled & same, mingled & ~same
    if min(within.sum(), between.sum()) < MIN_PAIRS:
        return False
    if (pairs.distance[between] < 0.98 * np.quantile(pairs.distance[within], CLOSEST)).mean() > MAX_CLOSER_BETWEEN:
        return True
    if cell_type is None:
        return False
    types = cell_type[pairs.cells]
    donor = permute_within(np.random.default_rng(0), group_codes(section[pairs.cells], label + 1))
    by_chance = pairs.agree(types[donor])
    excess = pairs.agree(types) - 1.0 * by_chance
    error = excess[mingled].std() * np.sqrt(1 / within.sum() + 1 / between.sum())
    # A label that is itself a kind of cell type leaves no pairs between labels that could agree.
    shares_types = by_chance[between].mean() > by_chance[within].mean() / 2
    gap = excess[within].mean() - excess[between].mean()
    return bool(shares_types and gap > MIN_Z * error and excess[between].mean() < excess[within].mean() / 3)
