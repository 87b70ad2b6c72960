import pandas as pd
from anndata import AnnData

from spide_scverse._analyses.patient_slopes import TripletByPatient
from spide_scverse._data.obs import Data, resolve_table, text
from spide_scverse._data.reading import read_fitted
from spide_scverse._data.stored.current import find_triplet
from spide_scverse._docstrings import documented
from spide_scverse._model import Resources
from spide_scverse._run.threads import default_threads


@documented(after="tl.fit", reads_counts=True)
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
    contrast
        The contrast that `estimate_without` is for, or `"pooled"`. By default the condition's first, if there is one.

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

    return by_patient(resolve_table(data, table_key), key, gene, index, niche, contrast, sigma, layer).slopes()


def by_patient(
    adata: AnnData,
    key: str,
    gene: str,
    index: str,
    niche: str,
    contrast: str | None,
    sigma: float | None,
    layer: str | None,
) -> TripletByPatient:
    triplet = find_triplet(adata, key, gene, index, niche, contrast, sigma)
    resources = Resources(n_jobs=default_threads())
    return TripletByPatient(read_fitted(adata, key, layer, resources.n_jobs, [text(gene)]), triplet, resources)
