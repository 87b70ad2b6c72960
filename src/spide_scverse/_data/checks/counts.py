"""Checks of the counts and the genes' names."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from spide_scverse._arrays import Array
from spide_scverse._data import limits
from spide_scverse._data.counts import CountReader, is_gene, is_tidy, tidied
from spide_scverse._data.messages import listed, require_known

NOT_FINITE = "NaN or infinite values"


def checked_genes(adata: AnnData, chosen: list[str] | None) -> list[str]:
    """The genes' names, once they are seen to be distinct and to hold those chosen."""
    if adata.n_vars == 0:
        raise ValueError("The table has no genes.")
    if not adata.var_names.is_unique:
        repeated = adata.var_names[adata.var_names.duplicated()].unique()
        raise ValueError(f"Duplicate gene names: {listed(repeated)}. Run `adata.var_names_make_unique()`.")
    genes = [str(name) for name in adata.var_names]
    if chosen is not None:
        require_known(chosen, np.array(genes)[is_gene(genes)], "genes", "the genes (control probes aside)")
    return genes


def checked_counts(
    adata: AnnData, layer: str | None, n_jobs: int, allow_normalised: bool = False
) -> tuple[CountReader, bool]:
    """A reader of the counts, once every value has been seen to be one, and whether they are normalised instead."""
    layers = [name for name in adata.layers if name is not None]
    if layer is not None:
        require_known([layer], layers, "layer", "the layers")
    matrix, where = (adata.X, "X") if layer is None else (adata.layers[layer], f"layer {layer!r}")
    if matrix is None:
        fault: str | None = "nothing"
    else:
        fault, largest, tidy = _inspect(CountReader(matrix, n_jobs), allow_normalised)
    if fault and (not allow_normalised or fault in ("nothing", NOT_FINITE)):
        others = [name for name in layers if name != layer and not _inspect(CountReader(adata.layers[name]))[0]]
        fix = f"Pass layer={others[0]!r}, which does." if others else "Put them in a layer, and name it with `layer=`."
        raise ValueError(f"{where} holds {fault}, but the model needs something that holds raw counts. {fix}")
    limits.COUNT.check(largest, where)
    # Torch has no unsigned types but bytes.
    whole = np.min_scalar_type(largest if largest < 256 else -largest - 1)
    return CountReader(matrix, n_jobs, np.dtype(np.float32) if fault else whole, not tidy), bool(fault)


def _inspect(counts: CountReader, to_the_end: bool = False) -> tuple[str | None, int, bool]:
    """What is wrong with the values as counts, the largest of them, and whether they are stored tidily."""

    def look(_: slice, __: slice, piece: sparse.csr_array) -> tuple[str | None, float, bool]:
        tidy = is_tidy(piece)
        values = (piece if tidy else tidied(piece)).data
        return _fault(values), values.max(initial=0), tidy

    worst, largest, all_tidy = None, 0, True
    for fault, top, tidy in counts.map(look):
        if fault == NOT_FINITE or (fault and not to_the_end):
            return fault, 0, False
        worst, largest, all_tidy = worst or fault, max(largest, int(top)), all_tidy and tidy
    return worst, largest, all_tidy


def _fault(values: Array) -> str | None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return NOT_FINITE
    if values.min(initial=0) < 0:
        return "negative values, as scaled data does"
    if values.dtype.kind == "f" and (fractional := values != np.rint(values)).any():
        return f"fractions such as {values[fractional][0]:.8g}, as normalised or logged data does"
    return None
