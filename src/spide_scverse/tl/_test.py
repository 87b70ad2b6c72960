from spide_scverse._data import store
from spide_scverse._data.checks.arguments import check_whole
from spide_scverse._data.current import current_fit
from spide_scverse._data.table import Data, resolve_table


def test(data: Data, *, min_samples: int | None = None, table_key: str | None = None, key: str = "spide") -> None:
    """Test every triplet: whether its mean slope is zero and, with a condition, whether the slope depends on it.

    P-values are moderated across triplets and combined over bandwidths. Q-values are Benjamini-Hochberg's over the
    tested triplets of each contrast.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.fit` has run.
    min_samples
        Test only index types that this many patients contribute to; by default, all that were fitted.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    None. Reads `uns[key]["fit"]` and no counts. Writes `uns[key]["test"]`, which `get.results` reads.

    Examples
    --------
    >>> spide.tl.test(adata)
    """
    from spide_scverse._fit.tables import tables_of_test

    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    check_whole(2, min_samples=min_samples)
    settings = current_fit(adata, key).settings
    fit = store.read_fit(adata, key)
    results = store.Results(min_samples or settings.min_samples, {}, {})
    for name in fit.contrasts["test"].unique():
        tables = tables_of_test(fit, name, list(range(len(fit.sigmas))), results.min_samples)
        results.triplets[name], results.inflation[name] = tables
    store.write_results(adata, key, results)


# pytest would otherwise collect this function from any test module that imports it.
test.__test__ = False  # type: ignore[attr-defined]
