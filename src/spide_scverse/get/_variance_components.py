import numpy as np
import pandas as pd

from spide_scverse._arrays import labelled
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented


@documented(after="tl.fit")
def variance_components(data: Data, *, table_key: str | None = None, key: str = "spide") -> pd.DataFrame:
    """How much levels and slopes vary between patients, as the genes of each index type share it.

    Returns
    -------
    From `uns[key]["fit"]`, a row per `index_type`, `sigma` and `term`: the `"intercept"`, or the `"slope"` on a
    `niche_type`. `variance` is on the natural-log scale, for slopes per within-section SD of the niche. It is 0 for
    what the mixed model does not let vary.

    Examples
    --------
    >>> slopes = spide.get.variance_components(adata).query("term == 'slope'")
    """
    fit = store.read_fit(resolve_table(data, table_key), key)
    index, bandwidth, term = np.indices(fit.index.variances.shape).reshape(3, -1)
    columns = {
        "index_type": labelled(index, fit.index_names),
        "sigma": fit.sigmas[bandwidth],
        "term": labelled(term.clip(max=1), ["intercept", "slope"]),
        "niche_type": labelled(term - 1, fit.niche_names),
        "variance": fit.index.variances.ravel(),
    }
    return pd.DataFrame(columns)
