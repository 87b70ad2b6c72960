"""What the table says of its patients as wholes."""

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array, group_codes
from spide_scverse._data.design import read_design
from spide_scverse._data.obs import column
from spide_scverse._data.sections import read_sections
from spide_scverse._data.stored.current import current_fit, current_niches
from spide_scverse._data.tissue import piece_codes
from spide_scverse._data.variables import read_variables
from spide_scverse._model import Study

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


def study_and_tissue(adata: AnnData, key: str) -> tuple[Study, float, float]:
    """The fit's design; the mean sections of a patient under one condition; and the mean cells of a section."""
    settings, (info, position) = current_fit(adata, key).settings, current_niches(adata, key)
    design = read_design(*read_variables(adata, settings), piece_codes(position), settings)
    used = design.unit >= 0
    unit = design.study.units.groupby(["sample", "condition"], observed=True).ngroup().to_numpy()[design.unit[used]]
    n_sections = group_codes(unit, read_sections(adata, info.library_key).codes[used]).max() + 1
    return design.study, n_sections / (unit.max() + 1), used.sum() / n_sections


def _is_constant(values: pd.Series, unit: Array) -> bool:
    known = values.notna().to_numpy()
    return bool((values[known] == values[known].groupby(unit[known]).transform("first")).all())
