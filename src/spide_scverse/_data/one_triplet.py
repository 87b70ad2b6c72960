"""Find one triplet in a stored fit."""

import numpy as np
from anndata import AnnData

from spide_scverse._arrays import middle
from spide_scverse._data.checks.arguments import one_bandwidth
from spide_scverse._data.obs import text
from spide_scverse._data.stored import store
from spide_scverse._messages import require_known
from spide_scverse._model.record import Triplet


def find_triplet(
    adata: AnnData, key: str, gene: str, index: str, niche: str, contrast: str | None, sigma: float | None
) -> Triplet:
    """By default, for the condition's first contrast and at the bandwidth that its results show."""
    fit = store.read_fit(adata, key)
    gene, index, niche, contrast = text(gene), text(index), text(niche), contrast or fit.contrast_names[:2][-1]
    require_known([contrast], fit.contrast_names, "contrast", "the contrasts")
    require_known([index], fit.index_names, "index", "the fitted index types")
    require_known([niche], fit.niche_names, "niche", "the niche types")
    fitted = np.flatnonzero(fit.genes.index == fit.index_names.index(index))
    rows = {fit.gene_names[fit.genes.gene[row]]: row for row in fitted.tolist()}
    require_known([gene], rows, "gene", f"the genes fitted in {index!r} (see `get.excluded`)")
    number = fit.contrast_names.index(contrast)
    if not fit.niches[fit.niche_names.index(niche)].has_bandwidth:
        sigma = sigma or fit.sigmas[middle(fit.sigmas.tolist())]
    elif sigma is None and store.has(adata, key, "test"):
        table = store.read_results(adata, key).tables[fit.contrasts["test"].iloc[number]]["triplet"]
        own = (table[["gene", "index_type", "niche_type", "contrast"]] == [gene, index, niche, contrast]).all(axis=1)
        sigma = next(iter(table["sigma"][own]), None)
    return Triplet(rows[gene], fit.niche_names.index(niche), number, one_bandwidth(sigma, fit.sigmas))
