"""Numeric columns of `obs` as niches."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_numeric_dtype

from spide_scverse._arrays import Array, per_group
from spide_scverse._data.obs import column
from spide_scverse._model import Exclusion, Niche, of_kind


def gradient_niches(adata: AnnData, names: list[str], piece: Array) -> tuple[list[Niche], Array]:
    """With their values (cells, gradients). `piece` is each cell's piece of tissue."""
    values = np.empty((adata.n_obs, len(names)), np.float32)
    for number, name in enumerate(names):
        values[:, number] = own = _read(adata, name, piece)
        known = np.isfinite(own)
        if not known.any() or (per_group(piece[known], own[known])[piece[known]] == own[known]).all():
            raise ValueError(
                f"obs[{name!r}] does not vary within any section, so it is no gradient. A value for each patient can "
                "be the `condition` or one of the `covariates` of `tl.fit`."
            )
    return [Niche(name, transform="identity", has_bandwidth=False) for name in names], values


def check_gradients_unchanged(adata: AnnData, niches: list[Niche], stored: Array, piece: Array) -> None:
    for number in of_kind(niches, "gradient"):
        name = niches[number].name
        if name in adata.obs.columns and not np.array_equal(_read(adata, name, piece), stored[:, number], True):
            raise ValueError(f"obs[{name!r}] has changed since the niches were made. Run `tl.niches` again.")


def sections_without(niches: list[Niche], stored: Array, section: pd.Categorical) -> Iterator[Exclusion]:
    for number in of_kind(niches, "gradient"):
        with_value = section[np.isfinite(stored[:, number])].unique()
        for name in section.categories.difference(with_value, sort=False):
            yield Exclusion("section", f"no value of {niches[number].name!r}, to which it contributes nothing", name)


def _read(adata: AnnData, name: str, piece: Array) -> Array:
    values = column(adata, name, "gradients")
    if not is_numeric_dtype(values.dtype):
        raise ValueError(
            f"obs[{name!r}] holds labels or text, and a gradient needs numbers. Convert it with `pd.to_numeric`, or "
            "measure the distance to one of its labels with `tl.distance`."
        )
    numbers = np.where(piece >= 0, values.to_numpy(float, na_value=np.nan), np.nan)
    if (abs(numbers) > np.finfo(np.float32).max).any():
        raise ValueError(f"obs[{name!r}] has infinite values. Cap them, or set them to NaN to leave those cells out.")
    return numbers.astype(np.float32)
