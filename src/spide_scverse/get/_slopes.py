from dataclasses import replace

import numpy as np
import pandas as pd

from spide_scverse._data import store
from spide_scverse._data.checks.arguments import choose_test, one_bandwidth
from spide_scverse._data.current import counts_fingerprint, current_fit
from spide_scverse._data.messages import require_known
from spide_scverse._data.table import Data, resolve_table, text
from spide_scverse._fit.plan import make_plan


def slopes(
    data: Data,
    *,
    gene: str,
    index: str,
    niche: str,
    sigma: float | None = None,
    layer: str | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> pd.DataFrame:
    """Each patient's own slope for one triplet, on the scale of `estimate` in `get.results`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.fit` has run, with the same cells and counts.
    gene, index, niche
        The triplet.
    sigma
        The bandwidth; by default, the one that `get.results` shows for the triplet.
    layer
        Where the counts are now, if they have moved since the fit.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    A row per contributing patient and condition, recomputed from the counts: `sample`, any `condition` and `group`,
    `sigma`, `slope`, its sampling error `se`, `n_cells`, and the mean log1p niche `mean_niche`. The slope is NaN where
    the patient's cells say nothing of it.

    Examples
    --------
    >>> slopes = spide.get.slopes(adata, gene="gene_0", index="T cell", niche="Tumour")
    """
    from spide_scverse._data.cohort import read_cohort
    from spide_scverse._fit.patient_slopes import patient_slopes

    adata = resolve_table(data, table_key)
    info, fit = current_fit(adata, key), store.read_fit(adata, key)
    gene, index, niche = text(gene), text(index), text(niche)
    require_known([index], fit.index_names, "index", "the fitted index types")
    require_known([niche], fit.niche_names, "niche", "the niche types")
    number = fit.index_names.index(index)
    fitted = np.array(fit.gene_names)[fit.genes.gene[fit.genes.index == number]]
    require_known([gene], fitted, "gene", f"the genes fitted in {index!r} (see `get.excluded`)")
    if sigma is None and store.is_tested(adata, key):
        tables = store.read_results(adata, key).triplets
        table = tables[choose_test(None, tables)]
        shown = table["sigma"][
            (table["gene"] == gene) & (table["index_type"] == index) & (table["niche_type"] == niche)
        ]
        sigma = next(iter(shown), None)
    bandwidth = one_bandwidth(sigma, fit.sigmas)

    only = {"index": [index], "genes": [gene], "sigmas": [fit.sigmas[bandwidth]], "layer": layer or info.settings.layer}
    settings = replace(info.settings, **only)
    reading = read_cohort(adata, key, settings)
    cohort, plan = reading.cohort, make_plan(reading.cohort, settings)
    if counts_fingerprint(plan.library, reading.position) != info.counts_fingerprint:
        raise ValueError("The counts or genes have changed since the fit. Name the counts with `layer=`, or refit.")
    table = patient_slopes(
        cohort, plan, settings, fit, number, cohort.genes.index(gene), fit.niche_names.index(niche), bandwidth
    )
    unused = [name for name, given in (("condition", settings.condition), ("group", settings.interaction)) if not given]
    return table.drop(columns=unused).reset_index(drop=True)
