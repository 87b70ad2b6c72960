"""Find one triplet in a stored fit, and read its counts again."""

import numpy as np
from anndata import AnnData

from spide_scverse._data import store
from spide_scverse._data.checks.arguments import one_bandwidth
from spide_scverse._data.cohort import read_again
from spide_scverse._data.table import text
from spide_scverse._fit.cohort import Resources
from spide_scverse._fit.scheduler import Scheduler, Task
from spide_scverse._fit.triplet import Triplet
from spide_scverse._messages import require_known
from spide_scverse._threads import default_threads


def read_triplet(
    adata: AnnData,
    key: str,
    gene: str,
    index: str,
    niche: str,
    contrast: str | None,
    sigma: float | None,
    layer: str | None,
) -> Triplet:
    """By default, for the condition's first contrast and at the bandwidth that its results show."""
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

    cohort, plan, settings = read_again(
        adata, key, layer, default_threads(), index=[index], genes=[gene], sigmas=[fit.sigmas[bandwidth]]
    )
    task = Task(0, np.array([cohort.genes.index(gene)]), lambda context, genes: (context, genes))
    ((context, genes),) = Scheduler(cohort, plan, settings, Resources(n_jobs=default_threads())).map([task])
    return Triplet(context, genes, fit, rows[gene], fit.niche_names.index(niche), contrasts.index(contrast), bandwidth)
