"""One gene in every cell, for the plots that show the data as they are."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._cells.survey import libraries
from spide_scverse._data.checks.raw_counts import read_values
from spide_scverse._data.features import read_features
from spide_scverse._data.variables import read_sizes
from spide_scverse._model import Settings
from spide_scverse._run.threads import default_threads


@dataclass(frozen=True)
class Expression:
    values: Array  # (cells,): in the user's own units
    library: Array  # (cells,)
    kind: str  # "count", "intensity", or "expression" where the user has normalised it

    @classmethod
    def read(cls, adata: AnnData, gene: str, layer: str | None, settings: Settings) -> Self:
        features = read_features(adata, [gene])
        counts, is_normalised = read_values(adata, replace(settings, layer=layer or settings.layer), default_threads())
        (column,) = np.flatnonzero(features.asked([gene]))
        if is_normalised or settings.measure == "intensity":
            as_stored = replace(counts, dtype=np.dtype(np.float32), unit=None)
            values = as_stored.read(np.arange(adata.n_obs), np.array([column])).ravel().astype(float)
            return cls(values, np.ones(adata.n_obs), "expression" if is_normalised else "intensity")
        values, library = libraries(counts, np.column_stack([features.asked([gene]), features.is_gene])).T
        if settings.size_key is not None:
            library = np.fmax(read_sizes(adata, settings.size_key), library)
        return cls(values, library, "count")

    def at_median_depth(self, is_index: Array) -> Array:
        """Counts at the index cells' median library size. Other values are kept as they are."""
        return self.values / self.library.clip(1) * np.median(self.library[is_index])
