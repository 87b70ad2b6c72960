import json
from typing import Literal

import pandas as pd

from spide_scverse._analyses.sensitivity.verdicts import by_call
from spide_scverse._data.checks.arguments import check_choices, choose_test
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented

Row = Literal["check", "call"]


@documented(after="tl.sensitivity")
def sensitivity(
    data: Data, *, test: str | None = None, level: Row = "check", table_key: str | None = None, key: str = "spide"
) -> pd.DataFrame:
    """What each call survives, from the strongest call down.

    Parameters
    ----------
    test
        `"condition"` or `"pooled"`. By default the condition test if its calls were retested, or else the pooled test.
    level
        A row for each `"check"` of each call, or one for each `"call"`.

    Returns
    -------
    From `uns[key]["sensitivity"]`, with the call's `gene`, `index_type`, `niche_type` and `contrast`. For each check:

    - `check`, `kind`: its name, such as `"within subtype"`; and `"within"`, `"covariates"`, `"patients"` or
      `"bandwidth"`.
    - `survives`, `outcome`: a call survives if it `"holds"`. Otherwise it `"shrinks"` to half of its estimate or less,
      keeps more but is `"uncertain"`, or is `"untested"` for want of cells or patients.
    - `kept`: the check's estimate as a share of the call's. Between bandwidths, both are per SD of the niche.
    - `sigma`, `estimate`, `se`, `ci_low`, `ci_high`, `pvalue`: as in `get.results`, at that one bandwidth.
    - `left_out`: the patient whose absence hurts the call most. The check `"without each patient"` shows that fit.

    For each call: its own `sigma`, `estimate`, `pvalue` and `qvalue`; `survives`, which is true if it holds in every
    check but the bandwidths, since an effect need not reach every distance; and a column per check with its outcome.

    Examples
    --------
    >>> spide.tl.sensitivity(adata)
    >>> robust = spide.get.sensitivity(adata, level="call").query("survives")
    """
    adata = resolve_table(data, table_key)
    check_choices(level=(level, Row))
    answer = store.read_answer(adata, key, "sensitivity")
    retested, tables = json.loads(answer.arguments)["test"], store.read_results(adata, key).tables
    test = choose_test(test, tables if test else retested)
    if test not in retested:
        raise ValueError(f"The calls of the {test} test were not retested. Run `tl.sensitivity` without `test=`.")
    table = answer.table[answer.table["test"] == test].drop(columns="test").reset_index(drop=True)
    labels = table.drop(columns="outcome").select_dtypes("category")
    table = table.assign(**{str(name): values.cat.remove_unused_categories() for name, values in labels.items()})
    return table if level == "check" else by_call(table, tables[test]["triplet"])
