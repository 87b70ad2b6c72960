"""Choose the rows of a result table that a plot shows."""

from collections.abc import Sequence
from contextlib import suppress

import pandas as pd
from anndata import AnnData

from spide_scverse._data.obs import texts
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import find_triplet
from spide_scverse._messages import require_known

type Names = str | Sequence[str] | None
COLUMNS = {"gene": "gene", "index": "index_type", "niche": "niche_type", "contrast": "contrast"}


def chosen_rows(table: pd.DataFrame, contrast: str | None, **names: Names) -> tuple[pd.DataFrame, str]:
    """Those of one contrast (by default the first) with the named genes and types, by p-value; and a title."""
    if table.empty:
        return table, ""
    contrasts = table["contrast"].cat.remove_unused_categories().cat.categories
    # Proximity has the pooled test and the conditions in one table.
    contrast = contrast or str(contrasts[:2][-1] if "gene" not in table and contrasts[0] == "pooled" else contrasts[0])
    kept = pd.Series(True, table.index)
    for argument, wanted in (names | {"contrast": contrast}).items():
        if wanted is not None:
            values = table.get(COLUMNS[argument], pd.Series())
            require_known(texts(wanted) or [], values.dropna().unique(), argument, "those that this test has")
            kept &= values.isin(texts(wanted) or [])
    return table[kept].sort_values("pvalue", kind="stable"), "Pooled test" if contrast == "pooled" else contrast


def shown_sigma(adata: AnnData, key: str, gene: str, index: str, niche: str, sigma: float | None) -> float | None:
    """By default the bandwidth of the triplet's row. What was not fitted has no row, and can be drawn all the same."""
    sigmas = store.read_fit(adata, key).sigmas
    if sigma is None:
        with suppress(ValueError):
            return float(sigmas[find_triplet(adata, key, gene, index, niche, None, None).bandwidth])
    return sigma
