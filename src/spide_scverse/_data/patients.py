"""What the table says of its patients as wholes."""

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._data.obs import column, labels
from spide_scverse._data.variables import read_variables
from spide_scverse._model import Settings

# Most columns differ between cells, and so many cells are enough to show it.
FIRST_CELLS = 2000


def unit_annotations(adata: AnnData, unit: Array, units: pd.DataFrame) -> pd.DataFrame:
    """The columns of `obs` with one value in each unit, and the units' own labels where their names are free."""
    cells, found = np.flatnonzero(unit >= 0), {}
    some = cells[:: len(cells) // FIRST_CELLS + 1]
    for name in adata.obs.columns.drop_duplicates(keep=False):
        values = column(adata, name, "obs")
        if _is_constant(values.iloc[some], unit[some]) and _is_constant(values.iloc[cells], unit[cells]):
            found[name] = values.iloc[cells].groupby(unit[cells]).first()
    own = units.loc[:, (units != "").any()].reset_index(drop=True)
    names = own["sample"].astype(str)
    if names.duplicated().any() and "condition" in own:
        names += ", " + own["condition"].astype(str)
    table = pd.DataFrame(dict(own.items()) | {name: values for name, values in found.items() if values.notna().any()})
    return table.set_axis(names.to_numpy())


def tissue_per_unit(adata: AnnData, settings: Settings, library_key: str | None) -> tuple[float, float]:
    """The mean sections of a patient under one condition, and the mean cells of each."""
    cells = read_variables(adata, settings)[0].filter(["sample", "condition", "group"])
    of_unit = list(cells)
    section = 0 if library_key is None else labels(adata, library_key, "library_key")
    sizes = cells.assign(section=section).groupby([*of_unit, "section"], observed=True).size()
    return len(sizes) / sizes.groupby(of_unit, observed=True).ngroups, float(sizes.mean())


def _is_constant(values: pd.Series, unit: Array) -> bool:
    known = values.notna().to_numpy()
    return bool((values[known] == values[known].groupby(unit[known]).transform("first")).all())
