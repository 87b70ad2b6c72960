from collections.abc import Sequence
from typing import Any

import torch

from spide_scverse._analyses.set_tests import SET_TESTS, GeneSets, gene_set_table, with_errors
from spide_scverse._data.checks.arguments import check_whole, checked_resources, choose_test
from spide_scverse._data.nets import Net, read_gene_sets
from spide_scverse._data.obs import Data, resolve_table, texts
from spide_scverse._data.reading import read_fitted
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import current_fit
from spide_scverse._docstrings import documented


@documented(after="tl.test")
def gene_sets(
    data: Data,
    *,
    net: Net,
    test: str | Sequence[str] | None = None,
    min_genes: int = 5,
    layer: str | None = None,
    device: str | torch.device = "auto",
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Test whether the genes of a set respond more than the other genes do.

    Patients are the replicates, so correlated genes do not count as independent. Genes that leakage could move are left
    out of both sides.

    Parameters
    ----------
    net
        A dict from each set's name to its genes, or a table with a `source` (the set) and a `target` (the gene) per
        row, as decoupler has them. Or the path of such a table (TSV or CSV), or of a GMT or GMX file, in UTF-8 and
        gzipped or not. Weights are not used.
    test
        Any of `"pooled"`, `"condition"` and `"celltype"`; by default, all that the fit has.
    min_genes
        The tested genes that a set needs in an index type. It also needs as many outside it as within.

    Returns
    -------
    None. Writes `uns[key]["gene_sets"]`, which `get.results(test="gene_sets")` reads. Only a fit of many millions of
    estimates makes it read the counts again, with `layer`, `device`, `n_jobs`, `client` and `progress`.

    Examples
    --------
    >>> sets = {"first ten": adata.var_names[:10], "next ten": adata.var_names[10:20]}
    >>> spide.tl.gene_sets(adata, net=sets)
    """

    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    check_whole(1, min_genes=min_genes)
    fit, results = store.read_fit(adata, key), store.read_results(adata, key)
    available = SET_TESTS if results.flat else SET_TESTS[:1]
    tests = [choose_test(name, available) for name in texts(test) or available]
    sets = GeneSets(*read_gene_sets(net, fit.gene_names), min_genes)
    resources = checked_resources(device, n_jobs, progress, client)

    current_fit(adata, key)
    store.check_not_outdated(adata, key)
    if fit.genes.errors.size == 0:
        fit = with_errors(read_fitted(adata, key, layer, resources.n_jobs), resources)
    table, untested = gene_set_table(fit, results.options, sets, tests)
    store.write_answer(adata, key, "gene_sets", table, untested, {"test": tests, "min_genes": min_genes})
