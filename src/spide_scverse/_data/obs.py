"""Find the table in what the user passed, and read its columns as labels or numbers."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted
from pandas.api.types import is_string_dtype

from spide_scverse._messages import listed, require_known

if TYPE_CHECKING:
    from spatialdata import SpatialData

type Data = AnnData | SpatialData
# What `astype(str)` and zarr leave of a missing value.
MISSING_TEXT = ("", "nan", "<NA>")
FLOATS = (float, np.floating)


def resolve_table(data: Data, table_key: str | None) -> AnnData:
    if isinstance(data, AnnData):
        if table_key is not None:
            raise ValueError("`table_key` names a table of a SpatialData, but this is an AnnData. Leave it out.")
        return data
    if not hasattr(data, "tables"):
        raise TypeError(f"Expected an AnnData or a SpatialData, not {type(data).__name__}.")
    names = list(data.tables)
    if table_key is None and len(names) != 1:
        raise ValueError(f"This SpatialData has {len(names)} tables ({listed(names)}). Name one with `table_key=`.")
    require_known([table_key or names[0]], names, "table_key", "the tables")
    return data.tables[table_key or names[0]]


def column(adata: AnnData, name: str, argument: str) -> pd.Series:
    """A column of `obs` in memory, indexed by position."""
    require_known([name], adata.obs.columns, argument, "the columns of obs")
    frame = adata.obs if isinstance(adata.obs, pd.DataFrame) else adata.obs[[name]].to_memory()
    values = frame[name].reset_index(drop=True)
    if isinstance(values.dtype, pd.ArrowDtype):
        return values.array.__arrow_array__().to_pandas().rename(name)
    return values


def text(label: Any) -> str:
    """A label as text, the same whether a missing value has turned its integers into floats or not."""
    return str(int(label)) if isinstance(label, FLOATS) and float(label).is_integer() else str(label)


def texts(labels: Any) -> list[str] | None:
    """One label or several, as a list of distinct texts."""
    if labels is None:
        return None
    several = isinstance(labels, Iterable) and not isinstance(labels, str)
    return list(dict.fromkeys(map(text, labels if several else [labels])))


def as_labels(values: pd.Series) -> pd.Categorical:
    """Text categories, with none unused. Plain text takes the order that AnnData gives it on saving."""
    original = pd.Categorical(values)
    used = np.bincount(original.codes + np.intp(1), minlength=len(original.categories) + 1)[1:]
    names = [text(category) if n else "" for category, n in zip(original.categories, used, strict=True)]
    categories = pd.Index([name for name in dict.fromkeys(names) if name not in MISSING_TEXT], dtype=object)
    found = pd.Categorical.from_codes(
        np.append(categories.get_indexer(pd.Index(names)), -1)[original.codes], categories
    )
    return in_natural_order(found) if is_string_dtype(values.dtype) else found


def in_natural_order(values: pd.Categorical) -> pd.Categorical:
    """With codes that follow from the labels alone, however the column has been saved or reordered."""
    return values.reorder_categories(list(_natural_order(frozenset(values.categories.tolist()))))


@lru_cache(16)
def _natural_order(names: frozenset[str]) -> tuple[str, ...]:
    return tuple(natsorted(sorted(names)))


def labels(adata: AnnData, name: str, argument: str) -> pd.Categorical:
    return as_labels(column(adata, name, argument))


def identifiers(adata: AnnData, name: str, argument: str) -> pd.Categorical:
    """Labels whose order means nothing, such as patients and sections."""
    return in_natural_order(labels(adata, name, argument))


def fingerprint(*columns: Any) -> str:
    """A checksum of the rows of some columns, whatever the order of the rows."""
    rows = pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(columns))), index=False)
    return f"{len(rows)}:{rows.to_numpy().sum(dtype=np.uint64):016x}"


COULD_BE_MISSING = ("none", "na", "n/a", "#n/a", "nan", "null", "")


def check_labels(values: pd.Categorical, name: str | None, meant: str | None = None) -> None:
    """Refuse labels that could be one, or could be none. A reference that the user named is `meant`."""
    spellings: dict[str, list[str]] = {}
    for label in values.categories:
        spellings.setdefault(" ".join(label.split()).casefold(), []).append(label)
    for plain, found in spellings.items():
        if len(found) > 1:
            raise ValueError(
                f"obs[{name!r}] has the labels {listed(found)}, which differ only by case or spaces. Spell them alike "
                "if they are the same, or rename one if they are not."
            )
        if plain in COULD_BE_MISSING and found[0] != meant:
            raise ValueError(
                f"obs[{name!r}] has the label {found[0]!r}, which could stand for a missing value. Set it to NaN to "
                "leave those cells out, or rename it if it is a real label."
            )
