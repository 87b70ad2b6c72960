import pandas as pd

from spide_scverse._data.checks.arguments import choose_test
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented


@documented(after="tl.calibrate")
def calibration(
    data: Data, *, test: str | None = None, table_key: str | None = None, key: str = "spide"
) -> pd.DataFrame:
    """How a test behaved under the shuffle null, per index type and per expression band.

    Returns
    -------
    From `uns[key]["calibrate"]`, a row per `contrast`, `sigma` and `group`, where `by` says whether the group is an
    `"index_type"` or a band of `"expression"` (the gene's mean count in the index type):

    - `lambda`, `n_tests`: as observed.
    - `null_lambda`, `null_low`, `null_high`: the mean and range of λ over the runs.
    - `null_tail`: how often p < 1e-4 came, over how often it should. It is noisy below 100,000 null tests.
    - `null`, `n_runs`, `runs_with_calls`: the null, its runs, and those with any q-value of at most 0.05.

    Examples
    --------
    >>> by_band = spide.get.calibration(adata).query("by == 'expression'")
    """
    adata = resolve_table(data, table_key)
    test, calibrations = choose_test(test, store.read_results(adata, key).tables), store.read_calibrations(adata, key)
    if test not in calibrations:
        raise ValueError(f"The {test} test has no null. Run `tl.calibrate` with null='block' first.")
    return calibrations[test].table.reset_index(drop=True)
