import pandas as pd

from spide_scverse._data.checks.arguments import one_bandwidth
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored.current import current_niches, niche_values
from spide_scverse._docstrings import documented
from spide_scverse._model import names_of


@documented(after="tl.niches")
def niches(data: Data, *, sigma: float | None = None, table_key: str | None = None, key: str = "spide") -> pd.DataFrame:
    """The niches at one bandwidth, before log1p.

    Parameters
    ----------
    sigma
        The bandwidth; needed where there are several.

    Returns
    -------
    A row per cell and a column per niche, from `obsm["{key}_niche_{sigma}"]`. Cells that were left out have NaN.

    Examples
    --------
    >>> tumour = spide.get.niches(adata, sigma=30)["Tumour"]
    """
    adata = resolve_table(data, table_key)
    info, _ = current_niches(adata, key)
    values = niche_values(adata, key, info.sigmas[one_bandwidth(sigma, info.sigmas)])
    return pd.DataFrame(values, adata.obs_names, names_of(info.niches), copy=True)
