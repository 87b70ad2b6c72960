import pandas as pd

from spide_scverse._data.checks.arguments import one_bandwidth
from spide_scverse._data.current import current_niches, density
from spide_scverse._data.table import Data, resolve_table


def niches(data: Data, *, sigma: float | None = None, table_key: str | None = None, key: str = "spide") -> pd.DataFrame:
    """The niches at one bandwidth, before log1p.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.niches` has run.
    sigma
        The bandwidth; needed where there are several.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    A row per cell and a column per niche type, from `obsm["{key}_niche_{sigma}"]`. Cells that were left out have NaN.

    Examples
    --------
    >>> tumour = spide.get.niches(adata, sigma=30)["Tumour"]
    """
    adata = resolve_table(data, table_key)
    info, _ = current_niches(adata, key)
    values = density(adata, key, info.sigmas[one_bandwidth(sigma, info.sigmas)])
    return pd.DataFrame(values, adata.obs_names, info.niches, copy=True)
