import pandas as pd

from spide_scverse._data.checks.arguments import choose_test
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented


@documented(after="tl.test")
def lambda_by_celltype(
    data: Data, *, test: str | None = None, table_key: str | None = None, key: str = "spide"
) -> pd.DataFrame:
    """The inflation factor λ of each index type at each bandwidth.

    λ is the median squared statistic over its value under the null. At 1, p-values mean what they say. Below 1 the test
    is conservative. Above 1 there is confounding or a widespread true effect.

    Returns
    -------
    From `uns[key]["test"]`: `index_type`, `contrast`, `sigma`, `lambda`, `n_tests`, the type's `n_cells`, the patients
    with any (`n_samples`), and the patients with enough to contribute (`n_samples_min_cells`). After
    `tl.calibrate`, also the `null` and its `null_lambda`, `null_low` and `null_high`.

    Examples
    --------
    >>> inflation = spide.get.lambda_by_celltype(adata)
    """
    adata = resolve_table(data, table_key)
    tables, calibrations = store.read_results(adata, key).inflation, store.read_calibrations(adata, key)
    test = choose_test(test, tables)
    table = tables[test].reset_index(drop=True)
    if test not in calibrations:
        return table
    null = calibrations[test].table.query("by == 'index_type'").set_index(["group", "contrast", "sigma"])
    return table.join(null[["null", "null_lambda", "null_low", "null_high"]], on=["index_type", "contrast", "sigma"])
