"""The rows that the page sorts and filters, few and short enough for a file that can be mailed."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

# Over all the tables. A row takes about 90 bytes.
MAX_ROWS = 40_000
# The strongest rows that are not calls.
NEAR_MISSES = 100
COLUMNS = [
    *("gene", "gene_set", "test", "index_type", "niche_type", "region", "contrast", "log2fc", "qvalue", "pvalue"),
    *(
        "empirical_fdp",
        "leak_suspect",
        "survives",
        "sigma",
        "estimate",
        "ci_low",
        "ci_high",
        "slope_reference",
        "slope_other",
    ),
    *("n_samples", "n_genes", "detected", "type_share", "leaked_share", "fails"),
]


def call_tables(tables: dict[str, pd.DataFrame], fdr: float) -> dict[str, dict[str, Any]]:
    """Each test's first rows by q-value, column by column. The calls come first."""
    n_calls = {test: int((table["qvalue"] <= fdr).sum()) for test, table in tables.items()}
    room, shown = MAX_ROWS, {}
    for done, test in enumerate(sorted(tables, key=n_calls.__getitem__)):
        n_rows = min(n_calls[test] + NEAR_MISSES, room // (len(tables) - done))
        rows = strongest(tables[test], n_rows).filter(COLUMNS).dropna(axis=1, how="all")
        columns = {str(name): _packed(values) for name, values in rows.items()}
        shown[test] = {"columns": columns, "n_rows": len(rows), "n_calls": n_calls[test]}
        room -= len(rows)
    return {test: shown[test] for test in tables}


def strongest(table: pd.DataFrame, n: int) -> pd.DataFrame:
    return table.iloc[np.lexsort((table["pvalue"], table["qvalue"]))[:n]]


def _packed(values: pd.Series) -> dict[str, list[Any]]:
    if is_bool_dtype(values):
        values = values.map({True: "yes", False: "no"})
    if is_numeric_dtype(values):
        return {"values": [_rounded(value) for value in values.astype(float).tolist()]}
    codes, labels = pd.factorize(values)
    return {"codes": codes.tolist(), "labels": [str(label) for label in labels]}


def _rounded(value: float) -> float | None:
    return None if not np.isfinite(value) else int(value) if value.is_integer() else float(f"{value:.3g}")
