import warnings
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from spide_scverse._data import store
from spide_scverse._data.checks.arguments import check_choices, check_whole, checked_resources, seed_of
from spide_scverse._data.table import Data, resolve_table

if TYPE_CHECKING:
    import torch

Null = Literal["block", "free", "labels"]


def calibrate(
    data: Data,
    *,
    null: Null = "block",
    n: int = 10,
    strata: str | None = None,
    rng: int | np.random.Generator | None = None,
    layer: str | None = None,
    device: "str | torch.device" = "auto",
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Check the tests on these data, by running them where there is nothing to find.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.test` has run, with the same cells and counts.
    null
        `"block"` slides each section's niches around a torus; it keeps their smoothness, so it is the one to trust.
        `"free"` permutes them between the cells of a type in a section. Both cost a fit per run. `"labels"` permutes
        the condition between patients, or within those seen under several; it checks the condition test only, and fits
        the cells once.
    n
        Runs. Where there are fewer other labellings, `"labels"` takes them all and says so.
    strata
        For `"labels"`: a column of `obs`, such as the slide, within whose levels patients are permuted.
    rng
        A seed or a generator.
    layer
        Where the counts are now, if they have moved since the fit.
    device, n_jobs, client, progress
        As in `tl.fit`.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    None. Reads the counts again. Writes `uns[key]["calibrate"]` for each test that the null checks, in place of that
    test's earlier null. `get.calibration` then has the null's λ, `get.results` has `empirical_fdp`, and
    `pl.lambda_by_celltype` draws the null's range.

    Examples
    --------
    >>> spide.tl.calibrate(adata, null="labels", n=20, rng=0)
    """
    from spide_scverse._data.cohort import read_again, unit_strata
    from spide_scverse._fit.analysis import Analysis
    from spide_scverse._fit.nulls import label_null, niche_null, null_table, triplet_fdp
    from spide_scverse._fit.tables import of_test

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
    analysis = Analysis(*read_again(adata, key, layer, resources.n_jobs), resources, results.options)

    seed = seed_of(rng)
    rng, arguments = np.random.default_rng(seed), store.as_json({"null": null, "n": n, "strata": strata, "rng": seed})
    if null == "labels":
        runs = label_null(analysis, unit_strata(adata, strata, analysis.cohort), n, rng)
        if not runs:
            raise ValueError(f"The condition is the same within each level of {strata!r}. Leave `strata` out.")
        if len(runs) < n:
            warnings.warn(f"These patients have only {len(runs)} other labellings; all of them were run.", stacklevel=2)
    else:
        runs = list(niche_null(analysis, null, n, rng))

    calibrations, observed = store.read_calibrations(adata, key), analysis.tests(fit)
    for name in ["condition"] if null == "labels" else results.tables:
        triplets, tables = results.tables[name]["triplet"], []
        fdp = np.empty(len(triplets))
        for test in of_test(fit, observed, name):
            nulls = [outcomes[test.contrast] for outcomes in runs]
            own = (triplets["contrast"] == fit.contrasts["contrast"].iloc[test.contrast]).to_numpy()
            fdp[own] = triplet_fdp(triplets[own], nulls)
            tables.append(null_table(fit, test, nulls))
        table = pd.concat(tables, ignore_index=True).assign(null=null)
        labels = dict.fromkeys(["contrast", "by", "group", "null"], "category")
        calibrations[name] = store.Calibration(table.astype(labels), fdp, arguments)
    store.write_calibrations(adata, key, calibrations)
