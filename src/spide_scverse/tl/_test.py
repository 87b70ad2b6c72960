from spide_scverse._data import store
from spide_scverse._data.checks.arguments import check_whole
from spide_scverse._data.current import current_fit
from spide_scverse._data.table import Data, resolve_table


def test(
    data: Data,
    *,
    min_samples: int | None = None,
    weighted: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Test every triplet: whether its mean slope is zero and, with a condition, whether the slope depends on it.

    P-values are moderated across triplets and combined over bandwidths. Q-values are Benjamini-Hochberg's over the
    tested triplets of each contrast, with weights.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.fit` has run.
    min_samples
        Test only index types that this many patients contribute to; by default, all that were fitted.
    weighted
        With a condition, let each triplet's pooled test weight its condition test in the q-values, and the reverse.
        This finds more of the effects that one arm alone shows. P-values are the same either way.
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
    from spide_scverse._fit.tables import inflation_table, of_test, triplet_table
    from spide_scverse._fit.testing import run_tests

    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    check_whole(2, min_samples=min_samples)
    settings = current_fit(adata, key).settings
    fit = store.read_fit(adata, key)
    results = store.Results(min_samples or settings.min_samples, bool(weighted), {}, {})
    tests = run_tests(fit, list(range(len(fit.sigmas))), results.min_samples, results.weighted)
    for name in fit.contrasts["test"].unique():
        results.triplets[name] = triplet_table(fit, of_test(fit, tests, name))
        results.inflation[name] = inflation_table(fit, of_test(fit, tests, name), results.min_samples)
    store.write_results(adata, key, results)


# pytest would otherwise collect this function from any test module that imports it.
test.__test__ = False  # type: ignore[attr-defined]
