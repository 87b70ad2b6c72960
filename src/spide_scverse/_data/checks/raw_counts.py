"""Checks of the counts."""

from typing import Any

import numpy as np
from anndata import AnnData, Raw
from scipy import sparse

from spide_scverse._arrays import Array
from spide_scverse._data import limits
from spide_scverse._data.counts import CountReader, is_tidy, tidied
from spide_scverse._data.features import other_features
from spide_scverse._messages import require_known
from spide_scverse._model import Settings

NOT_FINITE = "NaN or infinite values"


def read_values(adata: AnnData, settings: Settings, n_jobs: int) -> tuple[CountReader, bool]:
    """A reader of the values that a fit with these settings takes, and whether they are normalised already."""
    return checked_counts(adata, settings.layer, n_jobs, allow_normalised=settings.is_linear)


def checked_counts(
    adata: AnnData, layer: str | None, n_jobs: int, allow_normalised: bool = False
) -> tuple[CountReader, bool]:
    """A reader of the counts, once every value has been seen to be one, and whether they are normalised instead."""
    if layer is not None:
        require_known([layer], filter(None, adata.layers), "layer", "the layers")
    matrix, where = (adata.X, "X") if layer is None else (adata.layers[layer], f"layer {layer!r}")
    ignored = _ignored(adata)
    if matrix is None:
        fault: str | None = "nothing"
    else:
        fault, largest, tidy = _inspect(CountReader(matrix, n_jobs, ignored=ignored), allow_normalised)
    if fault and (not allow_normalised or fault in ("nothing", NOT_FINITE)):
        raise ValueError(f"{where} holds {fault}, but the model needs raw counts. {_advice(adata, layer, fault)}")
    limits.COUNT.check(largest, where)
    # Torch has no unsigned types but bytes.
    whole = np.min_scalar_type(largest if largest < 256 else -largest - 1)
    return CountReader(matrix, n_jobs, np.dtype(np.float32) if fault else whole, not tidy, ignored), bool(fault)


def _ignored(adata: AnnData | Raw) -> Array | None:
    """Proteins beside the genes need not be counts."""
    others = list(other_features(adata))
    return np.isin(np.arange(adata.n_vars), others) if others else None


def _advice(adata: AnnData, layer: str | None, fault: str) -> str:
    def holds_counts(matrix: Any, of: AnnData | Raw) -> bool:
        return matrix is not None and not _inspect(CountReader(matrix, ignored=_ignored(of)))[0]

    for name in filter(None, adata.layers):
        if name != layer and holds_counts(adata.layers[name], adata):
            return f"Pass layer={name!r}, which holds them."
    if layer is not None and holds_counts(adata.X, adata):
        return "Leave `layer` out: X holds them."
    if adata.raw is not None and holds_counts(adata.raw.X, adata.raw):
        return "`.raw` holds them: go on with `adata = adata.raw.to_adata()`."
    if fault == NOT_FINITE:
        return "If panels that differ were joined, pass `fill_value=0` to `concat`; otherwise remove those cells."
    return (
        "No layer holds them, nor does `.raw`. Read them again from the original files into a layer, and name it with "
        "`layer=`. Estimated counts, as from ambient correction or probabilistic segmentation, can be rounded. For "
        "intensities or normalised values, `tl.fit` has method='two_stage'."
    )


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
