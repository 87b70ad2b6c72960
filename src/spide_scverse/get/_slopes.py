import numpy as np
import pandas as pd

from spide_scverse._data import store
from spide_scverse._data.checks.arguments import one_bandwidth
from spide_scverse._data.messages import require_known
from spide_scverse._data.table import Data, resolve_table, text


def slopes(
    data: Data,
    *,
    gene: str,
    index: str,
    niche: str,
    contrast: str | None = None,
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
    contrast
        The contrast that `estimate_without` is for, or `"pooled"`. By default the condition's first, if there is one.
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
    the patient's cells say nothing of it. `estimate_without` is the `contrast`'s estimate without that patient: if it
    falls towards zero, that patient carries the call.

    Examples
    --------
    >>> slopes = spide.get.slopes(adata, gene="gene_0", index="T cell", niche="Tumour")
    """
    from spide_scverse._data.cohort import read_again
    from spide_scverse._fit.patient_slopes import Triplet, patient_slopes

    adata = resolve_table(data, table_key)
    fit = store.read_fit(adata, key)
    gene, index, niche, contrasts = text(gene), text(index), text(niche), fit.contrasts["contrast"].tolist()
    contrast = contrast or contrasts[:2][-1]
    require_known([contrast], contrasts, "contrast", "the contrasts")
    require_known([index], fit.index_names, "index", "the fitted index types")
    require_known([niche], fit.niche_names, "niche", "the niche types")
    fitted = np.flatnonzero(fit.genes.index == fit.index_names.index(index))
    rows = {fit.gene_names[fit.genes.gene[row]]: row for row in fitted.tolist()}
    require_known([gene], rows, "gene", f"the genes fitted in {index!r} (see `get.excluded`)")
    if sigma is None and store.has(adata, key, "test"):
        table = store.read_results(adata, key).tables[fit.contrasts["test"].iloc[contrasts.index(contrast)]]["triplet"]
        own = (table[["gene", "index_type", "niche_type", "contrast"]] == [gene, index, niche, contrast]).all(axis=1)
        sigma = next(iter(table["sigma"][own]), None)
    bandwidth = one_bandwidth(sigma, fit.sigmas)

    cohort, plan, settings = read_again(adata, key, layer, index=[index], genes=[gene], sigmas=[fit.sigmas[bandwidth]])
    triplet = Triplet(rows[gene], fit.niche_names.index(niche), contrasts.index(contrast), bandwidth)
    table = patient_slopes(cohort, plan, settings, fit, triplet)
    unused = [name for name, given in (("condition", settings.condition), ("group", settings.interaction)) if not given]
    return table.drop(columns=unused).reset_index(drop=True)
