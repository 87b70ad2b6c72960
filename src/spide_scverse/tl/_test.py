import warnings

from spide_scverse._data.checks.arguments import check_choices, check_whole
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import current_fit
from spide_scverse._docstrings import documented
from spide_scverse._model import Combine, Options, Procedure
from spide_scverse._results.all_tables import all_results
from spide_scverse._results.losses import lost_responses, lost_triplets


@documented(after="tl.fit")
def test(
    data: Data,
    *,
    min_samples: int | None = None,
    combine: Combine = "cauchy",
    procedure: Procedure = "bh",
    weighted: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Test every triplet: whether its mean slope is zero and, with a condition, whether the slope depends on it.

    P-values are combined over bandwidths, then per gene and index type, then per gene. With a condition, each gene's
    flat response to it is tested too. Each contrast has its own q-values.

    Parameters
    ----------
    min_samples
        Test only index types that this many patients contribute to; by default, all that were fitted. The overall
        test keeps every fitted type.
    combine
        How a gene's triplets make one p-value. `"cauchy"` follows the strongest; `"brown"` adds up weak ones.
    procedure
        `"bh"` is Benjamini-Hochberg within each level. `"hierarchical"` selects genes, then index types within them,
        then niches, and controls the mean share of false calls within what it selected.
    weighted
        Under `"bh"` with a condition, let each triplet's pooled test weight its condition test in the q-values, and the
        reverse. This finds more of the effects that one arm alone shows. P-values are the same either way.

    Returns
    -------
    None. Reads `uns[key]["fit"]` and no counts. Writes `uns[key]["test"]`, which `get.results` reads, and drops any
    earlier nulls and gene sets. Warns, with the cause, where most of a table could not be tested.

    Examples
    --------
    >>> spide.tl.test(adata)
    """

    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    check_whole(2, min_samples=min_samples)
    check_choices(combine=(combine, Combine), procedure=(procedure, Procedure))
    settings = current_fit(adata, key).settings
    store.check_not_outdated(adata, key)
    fit = store.read_fit(adata, key)
    options = Options(min_samples or settings.min_samples, bool(weighted), combine, procedure)
    results = all_results(fit, options)
    for loss in (*lost_triplets(fit, options.min_samples), *lost_responses(fit, options.min_samples)):
        warnings.warn(loss, stacklevel=2)
    store.write_results(adata, key, results)


# pytest would otherwise collect this function from any test module that imports it.
test.__test__ = False  # type: ignore[attr-defined]
