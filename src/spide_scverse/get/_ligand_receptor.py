import numpy as np
import pandas as pd

from spide_scverse._data.ligands import MIN_MEAN_COUNT, read_resource, subunits
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented
from spide_scverse._messages import require_known
from spide_scverse._model import Fit
from spide_scverse._results.leak_doubt import own_mean_counts
from spide_scverse.get._results import results


@documented(after="tl.test")
def ligand_receptor(
    data: Data,
    *,
    resource: pd.DataFrame,
    test: str | None = None,
    fdr: float | None = 0.05,
    table_key: str | None = None,
    key: str = "spide",
) -> pd.DataFrame:
    """The calls on ligand niches, each with the ligand's receptors that the index type expresses.

    Parameters
    ----------
    resource
        A table with the columns `ligand` and `receptor`, as liana gives it. Complexes are joined by `_`.
    fdr
        The q-value that makes a call. None keeps every tested row.

    Returns
    -------
    The rows of `get.results`, with `ligand`, `sender` and `receptor`: a row for each receptor whose subunits all have
    0.1 counts per index cell, leaked ones aside. `receptor_count` is that of the scarcest. A call with no such receptor
    has one row, with neither. `n_receptors_on_panel` tells a receptor that is absent from one that was not measured.

    Examples
    --------
    >>> import pandas as pd
    >>> resource = pd.DataFrame({"ligand": ["gene_9"], "receptor": ["gene_10_gene_11"]})
    >>> spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30, ligands=resource)
    >>> spide.tl.fit(adata, sample_key="patient", condition="response")
    >>> spide.tl.test(adata)
    >>> calls = spide.get.ligand_receptor(adata, resource=resource)
    """
    require_known([test] if test else [], ["condition", "pooled"], "test", "the tests of niches")
    fit, pairs = store.read_fit(resolve_table(data, table_key), key), read_resource(resource, "resource")
    named = {niche.name: "_".join(niche.genes) for niche in fit.niches if niche.genes}
    if not named:
        raise ValueError("This analysis has no ligands. Pass `ligands=` to `tl.niches`, then fit and test again.")
    calls = results(data, test=test, fdr=fdr, table_key=table_key, key=key)
    calls = calls[calls["niche_type"].isin(named)].astype({"index_type": str})
    senders = {name: name.removeprefix(f"{ligand} from ") for name, ligand in named.items()}
    calls = calls.assign(
        ligand=calls["niche_type"].astype(str).map(named), sender=calls["niche_type"].astype(str).map(senders)
    )

    receptors = _receptors(fit, pairs[pairs["ligand"].isin(named.values())])
    on_panel = receptors.groupby("ligand")["receptor"].nunique()
    expressed = receptors[receptors["receptor_count"] >= MIN_MEAN_COUNT].sort_values("receptor_count", ascending=False)
    table = calls.astype({"ligand": str}).merge(expressed, "left", ["ligand", "index_type"])
    table["n_receptors_on_panel"] = on_panel.reindex(table["ligand"], fill_value=0).to_numpy()
    first = ["gene", "index_type", "ligand", "sender", "receptor", "receptor_count", "n_receptors_on_panel"]
    return table[[*first, *table.columns.drop(first)]]


def _receptors(fit: Fit, pairs: pd.DataFrame) -> pd.DataFrame:
    """Each pair whose receptor is on the panel, in each cell type."""
    position, mean = {name: number for number, name in enumerate(fit.gene_names)}, own_mean_counts(fit)
    rows = [
        (ligand, receptor, cell_type, count)
        for ligand, receptor in pairs.to_numpy()
        if (genes := [position[gene] for gene in subunits(receptor, position)])
        for cell_type, count in zip(fit.type_names, np.min(mean[:, genes], 1), strict=True)
    ]
    kinds = {"ligand": str, "receptor": str, "index_type": str, "receptor_count": float}
    return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)
