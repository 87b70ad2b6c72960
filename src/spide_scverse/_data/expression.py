"""One gene in every cell, for the plots that show the data as they are."""

from collections.abc import Callable

import numpy as np
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._cells.survey import libraries
from spide_scverse._data.checks.raw_counts import checked_counts
from spide_scverse._data.features import read_features
from spide_scverse._data.variables import read_sizes
from spide_scverse._model import Settings
from spide_scverse._run.threads import default_threads


def read_expression(
    adata: AnnData, gene: str, layer: str | None, is_index: Array, settings: Settings, scale: Callable[[Array], Array]
) -> Array:
    """Counts at the index cells' median library size, on some `scale`. Values that are normalised already are kept."""
    features = read_features(adata, [gene])
    counts, is_normalised = checked_counts(adata, layer or settings.layer, default_threads(), settings.is_linear)
    own, library = libraries(counts, np.column_stack([features.asked([gene]), features.is_gene])).T
    if settings.size_key is not None:
        library = np.fmax(read_sizes(adata, settings.size_key), library)
    return own if is_normalised else scale(own / library.clip(1) * np.median(library[is_index]))
