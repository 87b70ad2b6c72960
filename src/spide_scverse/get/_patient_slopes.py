import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from spide_scverse._analyses.patient_slopes import slope_matrix
from spide_scverse._data.checks.arguments import check_share, checked_resources, choose_test
from spide_scverse._data.limits import Limit
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.patients import unit_annotations
from spide_scverse._data.reading import read_fitted
from spide_scverse._data.stored import store
from spide_scverse._data.triplets import TRIPLET, Triplets, locate, read_triplets
from spide_scverse._docstrings import documented
from spide_scverse._messages import require_known
from spide_scverse.get._results import results

SLOPES = Limit(200_000_000, "patients × triplets", "Lower `fdr`, or pass fewer `triplets`.")


@documented(after="tl.test", reads_counts=True)
def patient_slopes(
    data: Data,
    *,
    fdr: float | None = 0.05,
    test: str | None = None,
    contrast: str | None = None,
    triplets: Triplets | None = None,
    sigma: float | None = None,
    layer: str | None = None,
    n_jobs: int | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> AnnData:
    """Each patient's own slope for many triplets, for heatmaps, clustering and models of an outcome.

    The calls of the condition test were chosen for separating the conditions, so it proves nothing that they do so
    here. To relate slopes to the condition again, or to an outcome that goes with it, take those of the pooled test.

    Parameters
    ----------
    fdr
        Take the triplets with a q-value of at most this. None takes all that were tested.
    contrast
        Take the calls of this contrast alone. By default, a triplet that several call comes once, with its best row.
    triplets
        In place of the calls: a table with `gene`, `index_type`, `niche_type` and perhaps `sigma`, such as some rows
        of `get.results`, or a list of (gene, index type, niche).
    sigma
        The bandwidth of all the slopes; by default, the one that `triplets` or `get.results` has for each.

    Returns
    -------
    An AnnData with a row per patient, or per patient and condition, and a column per triplet. `X` and `layers["se"]`
    are the `slope` and `se` of `get.slopes`, and are NaN where a patient's cells say nothing of the slope. `obs` has
    each column of the data's `obs` that has one value per row, and `var` has the triplets' table.

    Examples
    --------
    >>> matrix = spide.get.patient_slopes(adata, test="pooled", fdr=0.05)
    >>> slopes = matrix.to_df()
    """
    adata, resources = resolve_table(data, table_key), checked_resources("cpu", n_jobs, False)
    check_share(fdr=fdr)
    fit = store.read_fit(adata, key)
    if contrast is not None:
        require_known([contrast], fit.contrast_names, "contrast", "the contrasts")
        test = test or str(fit.contrasts["test"].iloc[fit.contrast_names.index(contrast)])
    test = choose_test(test, fit.contrasts["test"].unique().tolist())
    contrasts = fit.contrasts["contrast"][fit.contrasts["test"] == test].tolist()
    if contrast is not None:
        require_known([contrast], contrasts, "contrast", f"the contrasts of the {test} test")
        contrasts = [contrast]

    def shown(fdr: float | None) -> pd.DataFrame:
        table = results(adata, test=test, fdr=fdr, key=key)
        return table[table["contrast"].isin(contrasts)].drop_duplicates(TRIPLET)

    table = read_triplets(shown(fdr) if triplets is None else triplets)
    if sigma is not None:
        table = table.assign(sigma=sigma)
    elif "sigma" not in table:
        known = shown(None) if store.has(adata, key, "test") else table.iloc[:0].assign(sigma=np.nan)
        table = table.merge(known[[*TRIPLET, "sigma"]], how="left", on=TRIPLET)
    SLOPES.check(len(fit.units) * len(table), "The matrix")
    row, niche, bandwidth = locate(fit, table)
    first = ~pd.MultiIndex.from_arrays([row, niche, bandwidth]).duplicated()
    table = table.assign(sigma=fit.shown_sigma(bandwidth, niche))[first]

    fitted = read_fitted(adata, key, layer, resources.n_jobs, table["gene"].unique().tolist())
    slopes, errors = slope_matrix(fitted, row[first], niche[first], bandwidth[first], resources)
    obs = unit_annotations(adata, fitted.cohort.unit, fit.units)
    obs.index = make_index_unique(obs.index)
    return AnnData(slopes, obs=obs, var=table.set_axis(_names(table)), layers={"se": errors})


def _names(table: pd.DataFrame) -> pd.Index:
    rows = zip(*(table[name] for name in (*TRIPLET, "sigma")), table.duplicated(TRIPLET, keep=False), strict=True)
    names = [
        f"{gene} in {index} {'along' if np.isnan(sigma) else 'near'} {niche}" + f" at {sigma:g}" * is_repeated
        for gene, index, niche, sigma, is_repeated in rows
    ]
    return make_index_unique(pd.Index(names, dtype=str))
