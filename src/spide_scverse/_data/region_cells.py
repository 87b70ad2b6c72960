"""From a table to the comparisons between its regions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array, group_codes, group_means
from spide_scverse._data import limits
from spide_scverse._data.design import covariate_matrices, observed
from spide_scverse._data.obs import check_labels, labels
from spide_scverse._data.variables import read_covariates, reference_first
from spide_scverse._messages import listed
from spide_scverse._model import Comparison, Exclusion

REST = "rest"


def read_region_cells(
    adata: AnnData, groupby: str, reference: str | None, covariates: list[str], cluster: Array, size: Array
) -> tuple[pd.DataFrame, dict[str, str], list[Exclusion]]:
    """The region and covariates of the cells that can be used, by position; the user's names; and what cannot."""
    cells, names = pd.DataFrame({"region": labels(adata, groupby, "groupby")}), {"region": groupby}
    limits.REGIONS.check(cells["region"].nunique(), f"obs[{groupby!r}]")
    check_labels(cells["region"].array, groupby, reference)
    columns, covariate_names = read_covariates(adata, covariates, adata.n_obs)
    cells, names = cells.assign(**columns), names | covariate_names
    lacking = {f"no value in obs[{names[str(name)]!r}]": values.isna().to_numpy() for name, values in cells.items()}
    lacking |= {"no section or patient": cluster < 0, "no counts": ~(size > 0)}
    kept, exclusions = np.ones(len(cells), bool), []
    for reason, lacks in lacking.items():
        if n_cells := int((kept & lacks).sum()):
            exclusions.append(Exclusion("cells", reason, n_cells=n_cells))
        kept &= ~lacks
    return cells[kept], names, exclusions


def choose_reference(region: pd.Series, reference: str | None, name: str) -> str:
    region = region.cat.remove_unused_categories()
    levels = region.cat.categories.tolist()
    if len(levels) < 2:
        raise ValueError(f"{name!r} has one level only ({listed(levels)}), so nothing to compare.")
    if reference == REST or (reference is None and len(levels) > 2):
        if reference is None and REST in levels:
            raise ValueError(f"{name!r} has a region named {REST!r}. Rename it, or pass reference={REST!r} to mean it.")
        return REST
    return reference_first(region, reference, "reference", name).cat.categories[0]


def comparisons(
    cells: pd.DataFrame, names: dict[str, str], reference: str, table: Comparison
) -> Iterator[tuple[str, str, Comparison]]:
    """Each region, its contrast's name, and its comparison. `table` has a row for every cell, and no columns yet."""
    region = cells["region"].cat.remove_unused_categories()
    against_rest = reference not in region.cat.categories
    for level in region.cat.categories.drop(reference, errors="ignore"):
        own = cells if against_rest else cells[region.isin([reference, level])]
        covariates = covariate_matrices(observed(own.drop(columns="region")), names)
        comparison = table[own.index.to_numpy()]
        section = group_codes(comparison.section)
        columns = np.column_stack([*covariates.values(), own["region"] == level]).astype(float)
        # The sections' intercepts have already taken what is the same over each of them.
        varies = (columns - group_means(section, columns)[section]).std(0) > 1e-9
        columns = columns[:, np.append(varies[:-1], True)]
        comparison = replace(comparison, section=section, columns=columns)
        order = np.lexsort((comparison.size, *comparison.xy.T, comparison.cluster, section))
        yield level, f"{level} - {reference}", comparison[order]
