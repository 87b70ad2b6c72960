"""Choose the rows of a result table that a plot shows."""

from collections.abc import Sequence

import pandas as pd

from spide_scverse._data.obs import texts
from spide_scverse._messages import require_known

type Names = str | Sequence[str] | None
COLUMNS = {"gene": "gene", "index": "index_type", "niche": "niche_type", "contrast": "contrast"}


def chosen_rows(table: pd.DataFrame, contrast: str | None, **names: Names) -> tuple[pd.DataFrame, str]:
    """Those of one contrast (by default the first) with the named genes and types, and a title for the contrast."""
    if table.empty:
        return table, ""
    contrast = contrast or str(table["contrast"].cat.remove_unused_categories().cat.categories[0])
    kept = pd.Series(True, table.index)
    for argument, wanted in (names | {"contrast": contrast}).items():
        if wanted is not None:
            values = table.get(COLUMNS[argument], pd.Series())
            require_known(texts(wanted) or [], values.dropna().unique(), argument, "those that this test has")
            kept &= values.isin(texts(wanted) or [])
    return table[kept], "Pooled test" if contrast == "pooled" else contrast
