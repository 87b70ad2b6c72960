"""What every table of results has."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, labelled
from spide_scverse._model import Fit
from spide_scverse._stats.combining import signed_statistic
from spide_scverse._stats.fdr import benjamini_hochberg

ALPHA = 0.05
# What summaries count as a call.
FDR = 0.05


def inference_columns(
    estimate: Array,
    error: Array,
    half_width: Array,
    df: Array,
    pvalue: Array,
    qvalue: Array | None = None,
    sign: Array | None = None,
    **other_scales: Array,
) -> dict[str, Array]:
    """By default, these rows are one family for the false discovery rate, and the statistic has the estimate's sign."""
    return {
        "estimate": estimate,
        "se": error,
        "ci_low": estimate - half_width,
        "ci_high": estimate + half_width,
        **other_scales,
        "stat": signed_statistic(pvalue, estimate if sign is None else sign),
        "df": df,
        "pvalue": pvalue,
        "qvalue": benjamini_hochberg(pvalue) if qvalue is None else qvalue,
    }


def by_pvalue(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    filled = [table for table in tables if len(table)] or tables[:1]
    table = filled[0]
    if len(filled) > 1:
        table = pd.concat(filled).astype(dict.fromkeys(table.select_dtypes("category"), "category"))
    if table["pvalue"].is_monotonic_increasing:
        return table.reset_index(drop=True)
    return table.sort_values("pvalue", kind="stable", ignore_index=True)


def contrast_labels(fit: Fit, contrast: int, n: int) -> pd.Categorical:
    names, tests = (fit.contrasts[column].to_numpy() for column in ("contrast", "test"))
    of_same_test = tests == tests[contrast]
    return labelled(np.full(n, of_same_test[:contrast].sum()), names[of_same_test].tolist())
