"""Checks of the counts, or of the intensities that stand in for them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData, Raw
from scipy import sparse

from spide_scverse._arrays import Array
from spide_scverse._data import limits
from spide_scverse._data.checks.linear_values import UNDO, transformed
from spide_scverse._data.counts import CountReader, is_tidy, tidied
from spide_scverse._data.features import other_features
from spide_scverse._data.intensities import Channels, units
from spide_scverse._messages import require_known
from spide_scverse._model import Settings

NOT_FINITE = "NaN or infinite values"
NOT_FINITE_ADVICE = "If panels that differ were joined, pass `fill_value=0` to `concat`; otherwise remove those cells."
NOT_COUNTS_ADVICE = (
    "For proteins' intensities, or expected counts as from proseg or SoupX, pass measure='intensity'. For values that "
    "can only be had normalised, `tl.fit` has method='two_stage'."
)


def read_values(adata: AnnData, settings: Settings, n_jobs: int) -> tuple[CountReader, bool]:
    """A reader of the values that a fit with these settings takes, and whether they are normalised already."""
    if settings.measure == "intensity":
        return checked_intensities(adata, settings.layer, n_jobs), False
    return checked_counts(adata, settings.layer, n_jobs, allow_normalised=settings.is_linear)


def checked_intensities(adata: AnnData, layer: str | None, n_jobs: int) -> CountReader:
    """A reader of the intensities as counts of each channel's unit, once they are seen to be on a linear scale."""
    matrix, where = _matrix(adata, layer)
    values, channels, fault = _inspect_intensities(matrix, adata, n_jobs, layer is None and "log1p" in adata.uns)
    if fault is None:
        return replace(values, unit=units(values, channels.powers[0]))
    found = _elsewhere(adata, layer, lambda matrix, of: not _inspect_intensities(matrix, of)[2])
    advice = found or (NOT_FINITE_ADVICE if fault[0] == NOT_FINITE else UNDO)
    raise ValueError(
        f"{where} holds {fault[0]}, but the model needs intensities on a linear scale. {advice} {fault[1]}".strip()
    )


def checked_counts(
    adata: AnnData, layer: str | None, n_jobs: int, allow_normalised: bool = False, otherwise: str = NOT_COUNTS_ADVICE
) -> tuple[CountReader, bool]:
    """A reader of the counts, once every value has been seen to be one, and whether they are normalised instead."""
    (matrix, where), ignored = _matrix(adata, layer), _ignored(adata)
    if matrix is None:
        fault: str | None = "nothing"
    else:
        fault, largest, tidy, density = _inspect(CountReader(matrix, n_jobs, ignored=ignored), allow_normalised)
    if fault and (not allow_normalised or fault in ("nothing", NOT_FINITE)):
        raise ValueError(
            f"{where} holds {fault}, but the model needs raw counts. {_advice(adata, layer, fault, otherwise)}"
        )
    limits.COUNT.check(largest, where)
    # Torch has no unsigned types but bytes.
    whole = np.min_scalar_type(largest if largest < 256 else -largest - 1)
    dtype = np.dtype(np.float32) if fault else whole
    return CountReader(matrix, n_jobs, dtype, not tidy, ignored, density=density), bool(fault)


def _ignored(adata: AnnData | Raw) -> Array | None:
    """Proteins beside the genes need not be counts."""
    others = list(other_features(adata))
    return np.isin(np.arange(adata.n_vars), others) if others else None


def _matrix(adata: AnnData, layer: str | None) -> tuple[Any, str]:
    if layer is None:
        return adata.X, "X"
    require_known([layer], filter(None, adata.layers), "layer", "the layers")
    return adata.layers[layer], f"layer {layer!r}"


def _elsewhere(adata: AnnData, layer: str | None, will_do: Callable[[Any, AnnData | Raw], bool]) -> str | None:
    """The way to another of the table's matrices that will do."""
    for name in filter(None, adata.layers):
        if name != layer and will_do(adata.layers[name], adata):
            return f"Pass layer={name!r}, which holds them."
    if layer is not None and adata.X is not None and will_do(adata.X, adata):
        return "Leave `layer` out: X holds them."
    if adata.raw is not None and adata.raw.X is not None and will_do(adata.raw.X, adata.raw):
        return "`.raw` holds them: go on with `adata = adata.raw.to_adata()`."
    return None


def _advice(adata: AnnData, layer: str | None, fault: str, otherwise: str) -> str:
    if found := _elsewhere(adata, layer, lambda matrix, of: not _inspect(CountReader(matrix, ignored=_ignored(of)))[0]):
        return found
    if fault == NOT_FINITE:
        return NOT_FINITE_ADVICE
    return (
        "No layer holds them, nor does `.raw`. Read them again from the original files into a layer, and name it with "
        f"`layer=`. {otherwise}"
    )


def _inspect_intensities(
    matrix: Any, of: AnnData | Raw, n_jobs: int = 1, noted_as_logged: bool = False
) -> tuple[CountReader, Channels, tuple[str, str] | None]:
    """A reader of the values as they are, what they show, and what is wrong with them."""
    if matrix is None:
        raise ValueError("X holds nothing. Name the intensities with `layer=`.")
    values = CountReader(matrix, n_jobs, ignored=_ignored(of))
    values = replace(values, needs_tidying=not all(values.map(lambda _, __, piece: is_tidy(piece))))
    with np.errstate(all="ignore"):
        channels = Channels.of(values)
    if not np.isfinite(channels.powers).all():
        return values, channels, (NOT_FINITE, "")
    return values, channels, transformed(values, channels, noted_as_logged)


def _inspect(counts: CountReader, to_the_end: bool = False) -> tuple[str | None, int, bool, float]:
    """What is wrong with the values as counts, the largest of them, whether they are stored tidily, and how densely."""

    def look(_: slice, __: slice, piece: sparse.csr_array) -> tuple[str | None, float, bool, int]:
        tidy = is_tidy(piece)
        values = (piece if tidy else tidied(piece)).data
        return _fault(values), values.max(initial=0), tidy, len(values)

    worst, largest, all_tidy, density = None, 0, True, 0.0
    for fault, top, tidy, n_values in counts.map(look):
        if fault == NOT_FINITE or (fault and not to_the_end):
            return fault, 0, False, 0
        worst, largest, all_tidy = worst or fault, max(largest, int(top)), all_tidy and tidy
        density += n_values / max(math.prod(counts.shape), 1)
    return worst, largest, all_tidy, density


def _fault(values: Array) -> str | None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return NOT_FINITE
    if values.min(initial=0) < 0:
        return "negative values, as scaled data does"
    if values.dtype.kind == "f" and (fractional := values != np.rint(values)).any():
        return f"fractions such as {values[fractional][0]:.8g}, as normalised or logged data does"
    return None
