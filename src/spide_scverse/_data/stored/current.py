"""Find stored niches, fits and triplets for use with the present cells, and refuse those made for others."""

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array, middle
from spide_scverse._data.checks.arguments import one_bandwidth
from spide_scverse._data.obs import fingerprint, text
from spide_scverse._data.stored import store
from spide_scverse._data.tissue import niche_fingerprint
from spide_scverse._data.variables import read_variables
from spide_scverse._data.weights import Typing
from spide_scverse._messages import require_known
from spide_scverse._model import FitInfo, Niche, NicheInfo, Triplet, names_of


def current_niches(adata: AnnData, key: str) -> tuple[NicheInfo, Array]:
    """What the niches were made from, and the cells' positions."""
    info = store.read_niche_info(adata, key)
    arrays = [store.position_key(key), *(store.niche_key(key, sigma) for sigma in info.sigmas)]
    missing = [name for name in (*arrays, info.spatial_key, info.proportions_key) if name and name not in adata.obsm]
    missing += [name for name in (info.cluster_key, info.library_key) if name and name not in adata.obs.columns]
    if missing:
        raise ValueError(f"The niches need {missing[0]!r}, which is gone from the table. Run `tl.niches` again.")
    position = np.asarray(adata.obsm[arrays[0]])
    typing = Typing.read(adata, info.cluster_key, info.proportions_key)
    if niche_fingerprint(adata, typing, info.library_key, info.spatial_key, position) != info.fingerprint:
        raise ValueError(
            "The niches were made for other cells, labels or coordinates: the table has since been subset, relabelled, "
            "moved or concatenated. Run `tl.niches` again. To test some cell types only, keep all the cells and pass "
            "`index=` to `tl.fit`."
        )
    return info, position


def current_fit(adata: AnnData, key: str) -> FitInfo:
    info = store.read_fit_info(adata, key)
    position = current_niches(adata, key)[1]
    if labels_fingerprint(read_variables(adata, info.settings)[0], position) != info.labels_fingerprint:
        raise ValueError("The patients, conditions or covariates have changed since the fit. Run `tl.fit` again.")
    return info


def niche_values(adata: AnnData, key: str, sigma: float) -> Array:
    return np.asarray(adata.obsm[store.niche_key(key, sigma)])


def one_niche(adata: AnnData, key: str, niche: str, sigma: float | None) -> tuple[NicheInfo, Array, float, Array]:
    """As `current_niches`; then the bandwidth, by default the middle one, and that niche on the scale of the slopes."""
    info, position = current_niches(adata, key)
    require_known([text(niche)], names_of(info.niches), "niche", "the niche types")
    sigma = info.sigmas[middle(info.sigmas) if sigma is None else one_bandwidth(sigma, info.sigmas)]
    number = names_of(info.niches).index(text(niche))
    values = info.niches[number].scaled(niche_values(adata, key, sigma)[:, number])
    return info, position, sigma if info.niches[number].has_bandwidth else np.nan, values


def described_niche(adata: AnnData, key: str, niche: str) -> Niche:
    niches = store.read_niche_info(adata, key).niches
    return niches[names_of(niches).index(text(niche))]


def labels_fingerprint(variables: pd.DataFrame, position: Array) -> str:
    return fingerprint(*position.T, *(values for _, values in variables.items()))


def counts_fingerprint(library: Array, size: Array | None, depth: Array, position: Array) -> str:
    return fingerprint(*position.T, library, depth, *([] if size is None else [size]))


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
        sigma = fit.sigmas[middle(fit.sigmas.tolist())]
    elif sigma is None and store.has(adata, key, "test"):
        table = store.read_results(adata, key).tables[fit.contrasts["test"].iloc[number]]["triplet"]
        own = (table[["gene", "index_type", "niche_type", "contrast"]] == [gene, index, niche, contrast]).all(axis=1)
        sigma = next(iter(table["sigma"][own]), None)
    return Triplet(rows[gene], fit.niche_names.index(niche), number, one_bandwidth(sigma, fit.sigmas))
