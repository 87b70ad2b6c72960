"""Read the design's columns of `obs` as labels or as numbers, whichever the data say they are."""

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_numeric_dtype

from spide_scverse._arrays import Array
from spide_scverse._data import limits
from spide_scverse._data.obs import as_labels, column, identifiers, in_natural_order, labels
from spide_scverse._messages import listed, require_known
from spide_scverse._model import Settings

# More distinct integers than this are amounts, not the codes of groups.
MAX_INTEGER_CODES = 12
EVENTS = {"1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0}


def read_variables(adata: AnnData, settings: Settings) -> tuple[pd.DataFrame, dict[str, str]]:
    """The columns of the design under names of our own, which are safe in a formula, and the user's name for each."""
    cells = pd.DataFrame({"sample": identifiers(adata, settings.sample_key, "sample_key")})
    names, n_patients = {"sample": settings.sample_key}, cells["sample"].nunique()
    limits.UNITS.check(n_patients, f"obs[{settings.sample_key!r}]")
    if settings.condition is not None:
        values, names["condition"] = column(adata, settings.condition, "condition"), settings.condition
        cells["condition"] = _condition(values, settings, n_patients) if settings.event is None else _times(values)
    if settings.event is not None:
        cells["event"], names["event"] = _events(column(adata, settings.event, "event")), settings.event
    if settings.interaction is not None:
        cells["group"], names["group"] = labels(adata, settings.interaction, "interaction"), settings.interaction
    if settings.within is not None:
        cells["within"], names["within"] = identifiers(adata, settings.within, "within"), settings.within
        limits.LEVELS.check(cells["within"].nunique(), f"within={settings.within!r}")
    covariates, covariate_names = read_covariates(adata, settings.covariates, n_patients)
    return cells.assign(**covariates), names | covariate_names


def read_covariates(adata: AnnData, given: list[str], n_patients: int) -> tuple[dict[str, pd.Series], dict[str, str]]:
    """As `read_variables`, for the covariates alone."""
    names = {f"covariate{number}": name for number, name in enumerate(given)}
    return {own: _covariate(column(adata, name, "covariates"), n_patients) for own, name in names.items()}, names


def _covariate(values: pd.Series, n_patients: int) -> pd.Series:
    """Labels also fit a number with few values, so integers that could be codes are read as labels."""
    if _is_number(values) and not _could_be_codes(values, n_patients):
        return _numbers(values)
    return pd.Series(in_natural_order(as_labels(values)))


def _condition(values: pd.Series, settings: Settings, n_patients: int) -> pd.Series:
    """Numbers for a continuous condition, or labels."""
    if settings.reference is not None or not _is_number(values) or values.nunique() <= 2:
        return pd.Series(as_labels(values))
    if _could_be_codes(values, n_patients):
        if settings.contrasts == "all":
            return pd.Series(as_labels(values))
        raise ValueError(
            f"The condition {values.name!r} holds the integers {listed(sorted(values.dropna().unique()))}, which could "
            "be groups or amounts. For groups pass `reference=`; for amounts convert it with `.astype(float)`."
        )
    return _numbers(values)


def _times(values: pd.Series) -> pd.Series:
    """Numbers, even where they are stored as categories or text. Only their order counts."""
    given = values.dt.total_seconds() if values.dtype.kind == "m" else values.astype(object)
    times = _numbers(pd.to_numeric(given, errors="coerce"))
    if len(wrong := as_labels(values[~(times >= 0)]).categories):
        raise ValueError(
            f"With `event`, the condition {values.name!r} must be the time to the event or to censoring, as a number "
            f"of at least 0, but it holds {listed(wrong)}. Correct those, or set them to NaN to leave the patients out."
        )
    return times


def _events(values: pd.Series) -> pd.Series:
    """1 for an event and 0 for censoring."""
    found = as_labels(values)
    meanings = [EVENTS.get(label.casefold(), np.nan) for label in found.categories]
    if np.isnan(meanings).any():
        raise ValueError(
            f"event={values.name!r} holds {listed(found.categories)}. It must be True or 1 where the event was seen, "
            "and False or 0 where the patient was censored, as in `obs['status'].map({'dead': 1, 'alive': 0})`."
        )
    return pd.Series(np.append(meanings, np.nan)[found.codes])


def reference_first(values: pd.Series, reference: str | None, argument: str, name: str) -> pd.Series:
    """Labels with the reference as the first level. Of two levels, the first is the default."""
    levels = values.cat.categories.tolist()
    if reference is None and len(levels) > 2:
        raise ValueError(
            f"{name!r} has {len(levels)} levels ({listed(levels)}). Name the one to compare the others with in "
            f"`{argument}=`; if these are amounts, convert the column with `.astype(float)`."
        )
    if reference is None:
        return values
    require_known([reference], levels, argument, f"the levels of {name!r} ({listed(levels)})")
    return values.cat.reorder_categories([reference, *(level for level in levels if level != reference)])


def read_sizes(adata: AnnData, size_key: str) -> Array:
    sizes = pd.to_numeric(column(adata, size_key, "size_key"), errors="coerce").to_numpy(float, na_value=np.nan)
    if np.isnan(sizes).all() or (sizes < 0).any() or np.isinf(sizes).any():
        raise ValueError(f"obs[{size_key!r}] must hold each cell's size as a number of at least 0, and not its log.")
    return sizes


def is_labels(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def _is_number(values: pd.Series) -> bool:
    inferred = values.infer_objects()
    return is_numeric_dtype(inferred) and not is_bool_dtype(inferred)


def _numbers(values: pd.Series) -> pd.Series:
    numbers = pd.Series(values.to_numpy(float, na_value=np.nan))
    if np.isinf(numbers).any():
        raise ValueError(f"obs[{values.name!r}] holds infinite values. Replace them, or set them to NaN.")
    return numbers


def _could_be_codes(values: pd.Series, n_patients: int) -> bool:
    distinct = values.dropna().unique()
    # A missing value turns integers into floats.
    whole = is_integer_dtype(values) or (values.hasnans and not np.any(distinct.astype(float) % 1))
    repeated = len(distinct) <= n_patients / 2 or max(distinct) <= len(distinct)
    return bool(whole and len(distinct) <= MAX_INTEGER_CODES and repeated)
