import numpy as np
import pandas as pd

from spide_scverse._arrays import labelled
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented


@documented(after="tl.fit")
def gene_fits(data: Data, *, table_key: str | None = None, key: str = "spide") -> pd.DataFrame:
    """How the fit of each gene went.

    Returns
    -------
    From `uns[key]["fit"]`, a row per `gene`, `index_type` and `sigma`: whether it `converged`, its `mean_count`, the
    negative binomial `dispersion`, the `working_dispersion` (1 for the default and `"sandwich"`), and the
    `tile_variance` between squares of tissue (0 for the other methods).

    Examples
    --------
    >>> failed = spide.get.gene_fits(adata).query("not converged")
    """
    fit = store.read_fit(resolve_table(data, table_key), key)
    genes = fit.genes
    row, bandwidth = np.nonzero(np.broadcast_to(genes.reported[:, None], genes.converged.shape))
    measures = "converged", "dispersion", "working_dispersion", "tile_variance"
    columns = {
        "gene": labelled(genes.gene[row], fit.gene_names),
        "index_type": labelled(genes.index[row], fit.index_names),
        "sigma": fit.sigmas[bandwidth],
        "mean_count": fit.shown_mean[row],
        **{name: getattr(genes, name)[row, bandwidth] for name in measures},
    }
    return pd.DataFrame(columns)
