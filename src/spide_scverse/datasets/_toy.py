import pandas as pd
from anndata import AnnData

from spide_scverse.datasets._simulate import simulate

NAMES = {
    "type_0": "Tumour",
    "type_1": "T cell",
    "type_2": "Fibroblast",
    "type_3": "Macrophage",
    "control": "non-responder",
    "treated": "responder",
    "treated - control": "responder - non-responder",
}


def toy() -> AnnData:
    """A simulated tissue microarray that takes seconds to analyse, and is the same each time.

    It has 5 responders and 5 non-responders, two cores of each, 4 cell types and 100 genes, with the nuisances of real
    tissue.

    Returns
    -------
    Sparse counts; `obs` with `cell_type`, `patient`, `section`, `response`, `age` and `slide`; `obsm["spatial"]` in µm;
    and the planted effects in `uns["truth"]`, as `simulate` stores them.

    Examples
    --------
    >>> adata = spide.datasets.toy()
    """
    adata = simulate(
        n_samples=10,
        n_sections=2,
        n_cells=700,
        n_types=4,
        n_genes=100,
        n_pooled=12,
        n_condition=12,
        effect=(0.3, 0.4, 0.5),
        patient_shift=0.3,
        flat_response=0.7,
        composition=0.3,
        spatial_field=0.15,
        slope_variation=0.03,
        leakage=0.05,
        rng=0,
    )
    obs = pd.DataFrame(adata.obs).rename(columns={"condition": "response"})
    adata.obs = obs[["cell_type", "patient", "section", "response", "age", "slide"]].copy()
    for table in (adata.obs, adata.uns["truth"]):
        for name in table.select_dtypes("category"):
            table[name] = table[name].cat.rename_categories(NAMES)
    return adata
