from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from spide_scverse._analyses.sensitivity.verdicts import sensitivity_table
from spide_scverse._data.alternatives import read_alternatives
from spide_scverse._data.checks.arguments import check_share, checked_resources, choose_test
from spide_scverse._data.obs import Data, resolve_table, texts
from spide_scverse._data.reading import read_fitted
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented


@documented(after="tl.test", reads_counts=True)
def sensitivity(
    data: Data,
    *,
    within: str | Sequence[str] | None = None,
    covariates: str | Sequence[str] | None = None,
    test: str | Sequence[str] | None = None,
    fdr: float = 0.05,
    layer: str | None = None,
    device: str | torch.device = "auto",
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Retest each call within subtypes or domains, with more covariates, without each patient and at each bandwidth.

    A call survives a check if it keeps its sign, over half of its estimate and a p-value of at most 0.05. The called
    genes are refitted, beside a small fixed sample of the panel that shows what the typical gene does.

    Parameters
    ----------
    within
        Columns of `obs` with subtypes or tissue domains. Each is a check of its own, on top of the fit's `within`.
        Cells without a value are left out of that check.
    covariates
        Columns of `obs` to adjust for, on top of the fit's. Each is a check of its own, and all together are one more.
    test
        Whose calls to retest: `"condition"`, `"pooled"` or, by default, both.

    Returns
    -------
    None. Reads the counts again. Writes `uns[key]["sensitivity"]` in place of any earlier one, for `get.sensitivity`
    and `pl.sensitivity`. Running `tl.test` or an earlier step again drops it.

    Examples
    --------
    >>> adata.obs["side"] = adata.obsm["spatial"][:, 0] // 250
    >>> spide.tl.sensitivity(adata, within="side")
    """

    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    check_share(fdr=fdr)
    results, resources = store.read_results(adata, key), checked_resources(device, n_jobs, progress, client)
    tests = [choose_test(name, results.tables) for name in texts(test) or sorted(results.tables)]
    within, covariates = texts(within) or [], texts(covariates) or []

    fitted = read_fitted(adata, key, layer, resources.n_jobs)
    alternatives = read_alternatives(adata, key, fitted, within, covariates, resources.n_jobs)
    triplets = {name: results.tables[name]["triplet"] for name in tests}
    called = [table[table["qvalue"] <= fdr].assign(test=name) for name, table in triplets.items()]
    table = sensitivity_table(fitted, results.options, pd.concat(called, ignore_index=True), alternatives, resources)
    arguments = {"within": within, "covariates": covariates, "test": tests, "fdr": fdr}
    store.write_answer(adata, key, "sensitivity", table, pd.DataFrame(), arguments)
