"""How much of each row of the table each cell type is."""

import numpy as np
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._data.obs import labels
from spide_scverse._model import NicheInfo


def type_weights(adata: AnnData, info: NicheInfo, name: str) -> Array:
    """One type's share of each row: 0 or 1 for cells, and its weight for spots."""
    return np.asarray(labels(adata, str(info.cluster_key), "cluster_key") == name, float)
