from collections.abc import Sequence

import pandas as pd

from spide_scverse._data import store
from spide_scverse._data.checks.arguments import choose_test, find_bandwidths
from spide_scverse._data.table import Data, resolve_table


def results(
    data: Data,
    *,
    test: str | None = None,
    sigma: float | Sequence[float] | None = None,
    fdr: float | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> pd.DataFrame:
    """The tested triplets, by p-value.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.test` has run.
    test
        `"condition"` or `"pooled"`. By default the condition test, or the pooled test where there is no condition.
    sigma
        Test at this bandwidth alone, or combine these. By default all are combined, and a row shows its best.
    fdr
        Keep the rows with a q-value of at most this.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    A row per (gene, index type, niche type, contrast), from `uns[key]` alone. docs/results.md explains the columns.

    Examples
    --------
    >>> calls = spide.get.results(adata, test="condition", fdr=0.05)
    """
    adata = resolve_table(data, table_key)
    stored = store.read_results(adata, key)
    test = choose_test(test, stored.triplets)
    if fdr is not None and not 0 <= fdr <= 1:
        raise ValueError(f"`fdr` is a share between 0 and 1, such as 0.05, not {fdr}.")
    if sigma is None:
        table, calibrations = stored.triplets[test], store.read_calibrations(adata, key)
        if test in calibrations:
            table = table.assign(empirical_fdp=calibrations[test].empirical_fdp)
    else:
        from spide_scverse._fit.tables import of_test, triplet_table
        from spide_scverse._fit.testing import run_tests

        fit = store.read_fit(adata, key)
        tests = run_tests(fit, find_bandwidths(sigma, fit.sigmas), stored.min_samples, stored.weighted)
        table = triplet_table(fit, of_test(fit, tests, test))
    table = (table if fdr is None else table[table["qvalue"] <= fdr]).reset_index(drop=True)
    labels = table.select_dtypes("category")
    return table.assign(**{str(name): values.cat.remove_unused_categories() for name, values in labels.items()})
