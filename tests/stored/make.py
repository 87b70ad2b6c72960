"""Stores an analysis in the present format, with what the readers give for it. Run once, when the format changes."""

from pathlib import Path

import pandas as pd

import spide_scverse as spide
from spide_scverse._data.stored.store import FORMAT_VERSION

TESTS = ["condition", "pooled", "celltype", "overall", "composition", "gene_sets", "regions"]


def text(value):
    return "nan" if pd.isna(value) else f"{value:.5g}" if isinstance(value, float) else str(value)


def first_rows(adata):
    """The start of every stored table, as one long table."""
    tables = {test: spide.get.results(adata, test=test) for test in TESTS}
    tables |= {level: spide.get.results(adata, level=level) for level in ("index", "gene")}
    tables = {name: table.sort_values("pvalue", kind="stable") for name, table in tables.items()}
    for name in ("calibration", "excluded", "gene_fits", "lambda_by_celltype", "niches", "variance_components"):
        tables[name] = getattr(spide.get, name)(adata)
    return pd.concat({name: table.head(2).astype(object).map(text).melt() for name, table in tables.items()}).droplevel(
        1
    )


if __name__ == "__main__":
    adata = spide.datasets.simulate(n_samples=8, n_cells=100, n_types=2, n_genes=18, n_pooled=2, n_condition=2, rng=0)
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(["NK/T", "γδ T"])
    design = {"sample_key": "patient", "condition": "condition", "progress": False}
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
    spide.tl.fit(adata, min_cells=25, **design)
    spide.tl.test(adata)
    spide.tl.calibrate(adata, n=1, rng=0, progress=False)
    spide.tl.gene_sets(adata, net={"a/b": adata.var_names[:4]}, min_genes=2, progress=False)
    spide.tl.composition(adata, **design)
    spide.tl.spatial_blocks(adata, library_key="section", n_blocks=2)
    spide.tl.regions(adata, groupby="subtype", library_key="section", progress=False)
    path = Path(__file__).with_name(f"format_{FORMAT_VERSION}.h5ad")
    adata.write_h5ad(path)
    first_rows(adata).to_csv(path.with_suffix(".csv"), index_label="table")
