import pandas as pd

from spide_scverse._data.checks.arguments import TESTS
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented
from spide_scverse._messages import require_known
from spide_scverse._results.left_out import COLUMNS, all_left_out


@documented(after="tl.test")
def excluded(data: Data, *, test: str | None = None, table_key: str | None = None, key: str = "spide") -> pd.DataFrame:
    """Everything that was left out, each with its reason.

    What `index=`, `niche=` and `genes=` did not ask for is not listed, nor is a type's own niche.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.fit` has run, or the step that `test` names.
    test
        `"composition"`, `"proximity"`, `"gene_sets"` or `"regions"` for what that step left out. By default, what
        `tl.fit` and `tl.test` did or, where there is no fit, the step that has run.

    Returns
    -------
    From `uns[key]`: the `kind` (`"cells"`, `"patient"`, `"index type"`, `"gene"`, `"triplet"`, `"flat response"`,
    `"pair"`, `"gene set"` or `"region"`), its `name`, where it was left out (`index_type`, `niche_type` and `contrast`;
    NaN for everywhere), `n_cells` and the `reason`.

    Examples
    --------
    >>> reasons = spide.get.excluded(adata).value_counts(["kind", "reason"])
    """
    adata = resolve_table(data, table_key)
    test = test or store.only_answer(adata, key)
    require_known([test] if test else [], TESTS, "test", "the tests")
    if test in store.ANSWERS:
        table = store.read_answer(adata, key, test).excluded.reset_index(drop=True)
    else:
        info, fit = store.read_fit_info(adata, key), store.read_fit(adata, key)
        min_samples = store.read_results(adata, key).options.min_samples if store.has(adata, key, "test") else 0
        table = all_left_out(fit, info, min_samples)
    return table.astype(dict.fromkeys(COLUMNS, object) | {"n_cells": "Int64"})
