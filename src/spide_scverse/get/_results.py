from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._data.checks.arguments import TESTS, check_choices, check_share, choose_test, find_bandwidths
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented
from spide_scverse._messages import require_known
from spide_scverse._results.all_tables import at_bandwidths

Tier = Literal["triplet", "index", "gene"]


@documented(after="tl.test")
def results(
    data: Data,
    *,
    test: str | None = None,
    level: Tier = "triplet",
    sigma: float | Sequence[float] | None = None,
    fdr: float | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> pd.DataFrame:
    """The tested rows, in order of q-value and then of p-value.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.test` has run, or the step that `test` names.
    test
        `"condition"`: the slope on a niche differs between conditions. `"pooled"`: its mean is not zero. `"celltype"`:
        an index type responds to the condition whatever its niche. `"overall"`: the mean of those responses. Or the
        result of `"composition"`, `"proximity"`, `"gene_sets"` or `"regions"`. By default the condition test, or the
        pooled test where there is no condition.
    level
        For the condition and pooled tests: a row per `"triplet"`, per gene and `"index"` type, or per `"gene"`.
    sigma
        For the same two: test at this bandwidth alone, or combine these. By default all are combined, and a row shows
        its best.
    fdr
        Keep the rows with a q-value of at most this.

    Returns
    -------
    The table, from `uns[key]` alone. The manual's page on results explains the columns.

    Examples
    --------
    >>> calls = spide.get.results(adata, test="condition", fdr=0.05)
    >>> genes = spide.get.results(adata, test="pooled", level="gene")
    """
    adata = resolve_table(data, table_key)
    test = test or store.only_answer(adata, key)
    require_known([test] if test else [], TESTS, "test", "the tests")
    check_choices(level=(level, Tier))
    check_share(fdr=fdr)
    if test not in (None, "condition", "pooled") and (level != "triplet" or sigma is not None):
        raise ValueError(f"`level` and `sigma` are for the condition and pooled tests. Leave them out for {test!r}.")
    table = (
        store.read_answer(adata, key, test).table if test in store.ANSWERS else _tested(adata, key, test, level, sigma)
    )
    table = table if fdr is None else table[table["qvalue"] <= fdr]
    table = table.iloc[np.lexsort((table["pvalue"], table["qvalue"]))].reset_index(drop=True)
    labels = table.select_dtypes("category")
    return table.assign(**{str(name): values.cat.remove_unused_categories() for name, values in labels.items()})


def _tested(
    adata: AnnData, key: str, test: str | None, level: Tier, sigma: float | Sequence[float] | None
) -> pd.DataFrame:
    stored = store.read_results(adata, key)
    test = choose_test(test, [*stored.tables, *stored.flat])
    if test in stored.flat:
        return stored.flat[test]
    if sigma is not None:
        fit = store.read_fit(adata, key)
        if len(bandwidths := find_bandwidths(sigma, fit.sigmas)) == len(fit.sigmas):
            return stored.tables[test][level]
        store.check_not_outdated(adata, key)
        return at_bandwidths(fit, stored, test, bandwidths)[level]
    table, calibrations = stored.tables[test][level], store.read_calibrations(adata, key)
    if level == "triplet" and test in calibrations:
        return table.assign(empirical_fdp=calibrations[test].empirical_fdp)
    return table
