"""How much of each row of the table each cell type is: a label for a cell, and weights for a spot."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_numeric_dtype

from spide_scverse._arrays import Array, labelled
from spide_scverse._data import limits
from spide_scverse._data.obs import labels, text
from spide_scverse._messages import listed, require_known
from spide_scverse._model import NicheInfo

CELL2LOCATION_PREFIX = re.compile(r"^(means?|q\d+)_?cell_abundance_w_sf_")
# Of a spot's total. RCTD's unconstrained fit leaves weights a little below zero.
MOST_NEGATIVE = -0.05


@dataclass(frozen=True)
class Typing:
    types: list[str]
    code: Array  # (rows,): a cell's type, 0 for every spot, and -1 for a row that has neither
    weights: Array | None = None  # (spots, types): each row sums to 1, or is 0

    @classmethod
    def read(cls, adata: AnnData, cluster_key: str | None, proportions_key: str | None) -> Self:
        if (cluster_key is None) == (proportions_key is None):
            raise ValueError(
                "Name the cells' types with `cluster_key`, or the spots' weights with `proportions_key`, and not both."
            )
        if cluster_key is not None:
            found = labels(adata, cluster_key, "cluster_key")
            return cls(found.categories.tolist(), found.codes.astype(int))
        types, weights = _read_weights(adata, str(proportions_key))
        return cls(types, weights.any(1) - 1, weights)

    def in_order(self, types: list[str]) -> Self:
        """With the same types, in the order that the niches have them."""
        position = pd.Index(types).get_indexer(pd.Index(self.types))
        if self.weights is None:
            return type(self)(types, np.append(position, -1)[self.code])
        return type(self)(types, self.code, self.weights[:, position.argsort()])

    def columns(self) -> list[Array | pd.Categorical]:
        """For a checksum, which the order of the types does not change."""
        if self.weights is None:
            return [labelled(self.code, self.types)]
        names = labelled(self.code, [repr(sorted(self.types))])
        return [names, *self.in_order(sorted(self.types)).weights.T]  # type: ignore[union-attr]


def type_weights(adata: AnnData, info: NicheInfo, name: str) -> Array:
    """One type's share of each row: 0 or 1 for cells, and its weight for spots."""
    typing = Typing.read(adata, info.cluster_key, info.proportions_key)
    number = typing.types.index(name)
    return (typing.code == number if typing.weights is None else typing.weights[:, number]).astype(float)


def _read_weights(adata: AnnData, key: str) -> tuple[list[str], Array]:
    require_known([key], adata.obsm, "proportions_key", "the keys of obsm")
    stored = adata.obsm[key]
    table = stored.to_memory() if hasattr(stored, "to_memory") else stored
    if not isinstance(table, pd.DataFrame):
        raise ValueError(
            f"obsm[{key!r}] does not name its cell types. Store it as "
            "`pd.DataFrame(weights, index=adata.obs_names, columns=types)`."
        )
    if others := [name for name, dtype in table.dtypes.items() if not is_numeric_dtype(dtype)]:
        raise ValueError(f"The columns {listed(others)} of obsm[{key!r}] are not numbers. Keep only the weights.")
    limits.CELL_TYPES.check(table.shape[1], f"obsm[{key!r}]")
    names = pd.Index([CELL2LOCATION_PREFIX.sub("", text(name)) for name in table.columns])
    if names.has_duplicates:
        raise ValueError(
            f"obsm[{key!r}] has several columns for {listed(names[names.duplicated()])}. Keep one of each."
        )
    values = table.to_numpy(float, na_value=0.0)
    if np.isinf(values).any() or (values < MOST_NEGATIVE * values.clip(0).sum(1, keepdims=True)).any():
        raise ValueError(
            f"obsm[{key!r}] has negative or infinite values. Pass proportions or abundances, not their logs or scores."
        )
    values, present = values.clip(0), (values > 0).any(0)
    if not present.any():
        raise ValueError(f"obsm[{key!r}] has no weight above zero. Check that its rows were matched to the spots.")
    in_order = np.sort(values, 1).sum(1, keepdims=True).clip(1e-300)
    return names[present].tolist(), (values[:, present] / in_order).astype(np.float32)
