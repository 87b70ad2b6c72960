import pandas as pd

from spide_scverse._data.table import Data, resolve_table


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
    from spide_scverse._data.triplet import read_triplet

    return read_triplet(resolve_table(data, table_key), key, gene, index, niche, contrast, sigma, layer).slopes()
