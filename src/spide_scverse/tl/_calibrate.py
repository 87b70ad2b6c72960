import warnings
from typing import Any, Literal

import numpy as np
import torch

from spide_scverse._analyses.nulls import beside_null, label_null, niche_null
from spide_scverse._analyses.resumed import resume
from spide_scverse._data.checks.arguments import check_choices, check_whole, checked_resources, seed_of
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.reading import read_fitted, unit_strata
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented

Null = Literal["block", "free", "labels"]


@documented(after="tl.test", reads_counts=True)
def calibrate(
    data: Data,
    *,
    null: Null = "block",
    n: int = 10,
    strata: str | None = None,
    rng: int | np.random.Generator | None = None,
    layer: str | None = None,
    device: str | torch.device = "auto",
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Check the tests on these data, by running them where there is nothing to find.

    Parameters
    ----------
    null
        `"block"` slides each section's niches around a torus; it keeps their smoothness, so it is the one to trust.
        `"free"` permutes them between the cells of a type in a section. Both cost a fit per run. `"labels"` permutes
        the condition between patients, or within those seen under several; it checks the condition test only, and fits
        the cells once.
    n
        Runs. Where there are fewer other labellings, `"labels"` takes them all and says so.
    strata
        For `"labels"`: a column of `obs`, such as the slide, within whose levels patients are permuted.

    Returns
    -------
    None. Reads the counts again. Writes `uns[key]["calibrate"]` for each test that the null checks, in place of that
    test's earlier null. `get.calibration` then has the null's λ, `get.results` has `empirical_fdp`, and
    `pl.lambda_by_celltype` draws the null's range.

    Examples
    --------
    >>> spide.tl.calibrate(adata, null="labels", n=20, rng=0)
    """

    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    check_choices(null=(null, Null))
    check_whole(1, n=n)
    fit, results = store.read_fit(adata, key), store.read_results(adata, key)
    if null == "labels" and "condition" not in results.tables:
        raise ValueError("This fit has no condition to permute. Use null='block'.")
    if null != "labels" and strata is not None:
        raise ValueError("`strata` is for null='labels'. The other nulls always shuffle within sections.")
    resources = checked_resources(device, n_jobs, progress, client)
    stream = resume(read_fitted(adata, key, layer, resources.n_jobs), resources)

    seed = seed_of(rng)
    if null == "labels":
        stratum = unit_strata(adata, strata, stream.cohort)
        runs = label_null(stream, results.options, stratum, n, np.random.default_rng(seed))
        if not runs:
            raise ValueError(f"The condition is the same within each level of {strata!r}. Leave `strata` out.")
        if len(runs) < n:
            warnings.warn(f"These patients have only {len(runs)} other labellings; all of them were run.", stacklevel=2)
    else:
        runs = list(niche_null(stream, results.options, null, n, np.random.default_rng(seed)))
    found = beside_null(fit, results, runs, {"null": null, "n": n, "strata": strata, "rng": seed}, resources.n_jobs)
    store.write_calibrations(adata, key, store.read_calibrations(adata, key) | found)
