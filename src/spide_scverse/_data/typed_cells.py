"""From a table with niches to its cells' types, for what needs no counts."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from spide_scverse._analyses.pair_ratios import TypedCells
from spide_scverse._arrays import Array, labelled
from spide_scverse._data.design import StudyCells
from spide_scverse._data.tissue import piece_codes
from spide_scverse._data.weights import Typing
from spide_scverse._messages import require_known
from spide_scverse._model import Niche, NicheInfo, Settings, counted_types, names_of


def read_typed_cells(adata: AnnData, info: NicheInfo, position: Array, design: StudyCells) -> TypedCells:
    rows = np.flatnonzero(design.stratum >= 0)
    typing = Typing.read(adata, info.cluster_key, info.proportions_key).in_order(info.types)
    if typing.weights is None:
        weights = sparse.eye_array(len(info.types), format="csr")[typing.code[rows]]
    else:
        weights = sparse.csr_array(typing.weights[rows], dtype=float)
    places = piece_codes(position)[rows], design.unit[rows], design.stratum[rows]
    return TypedCells(position[rows, :2], weights, *places)


def asked_pairs(types: list[str], niches: list[Niche], settings: Settings) -> pd.DataFrame:
    """The `index_type` and `niche_type` of each pair, with all types and all niches as the categories."""
    names = names_of(niches)
    require_known(settings.index or [], types, "index", "the cell types")
    require_known(settings.niche or [], names, "niche", "the niches of cell types")
    asked = np.outer(np.isin(types, settings.index or types), np.isin(names, settings.niche or names))
    index, niche = np.nonzero(asked & ~counted_types(niches, types))
    if not len(index):
        raise ValueError("There is no pair to test: a type is not tested against its own niche. Name two types.")
    return pd.DataFrame({"index_type": labelled(index, types), "niche_type": labelled(niche, names)})
