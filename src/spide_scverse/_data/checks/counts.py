"""Checks of the counts and the genes' names."""

import numpy as np
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._data import limits
from spide_scverse._data.counts import CountReader, is_gene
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
    fault, largest = ("nothing", 0) if matrix is None else _inspect(CountReader(matrix, n_jobs), allow_normalised)
    if fault and allow_normalised and fault not in ("nothing", NOT_FINITE):
        return CountReader(matrix, n_jobs), True
    if fault:
        others = [name for name in layers if name != layer and not _inspect(CountReader(adata.layers[name]))[0]]
        fix = f"Pass layer={others[0]!r}, which does." if others else "Put them in a layer, and name it with `layer=`."
        raise ValueError(f"{where} holds {fault}, but the model needs something that holds raw counts. {fix}")
    limits.COUNT.check(largest, where)
    return CountReader(matrix, n_jobs, np.min_scalar_type(largest)), False


def _inspect(counts: CountReader, to_the_end: bool = False) -> tuple[str | None, int]:
    """What is wrong with the values as counts, and the largest of them."""
    worst, largest = None, 0
    for fault, top in counts.map(lambda _, __, piece: (_fault(piece.data), piece.data.max(initial=0))):
        if fault == NOT_FINITE or (fault and not to_the_end):
            return fault, 0
        worst, largest = worst or fault, max(largest, int(top))
    return worst, largest


def _fault(values: Array) -> str | None:
    if not np.isfinite(values).all():
        return NOT_FINITE
    if values.min(initial=0) < 0:
        return "negative values, as scaled data does"
    if values.dtype.kind == "f" and (fractional := values != np.rint(values)).any():
        return f"fractions such as {values[fractional][0]:.8g}, as normalised or logged data does"
    return None
