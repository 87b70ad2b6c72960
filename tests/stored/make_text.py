"""Stored format_1_text.h5ad, at commit 822b908: a fit of plain text labels, whose order saving then changed."""

from pathlib import Path

import numpy as np

import spide_scverse as spide

adata = spide.datasets.simulate(n_cells=60, n_types=2, n_genes=24, mean_count=2, leakage=0.2, rng=0)
adata.obs = adata.obs[["cell_type", "section"]].assign(
    patient="P" + (adata.obs["patient"].cat.codes + 1).astype(str),
    condition=np.array(["Day2", "Day10"])[adata.obs["condition"].cat.codes],
)
spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
spide.tl.fit(adata, sample_key="patient", condition="condition", progress=False)
path = Path(__file__).with_name("format_1_text.h5ad")
spide.get.slopes(adata, gene="gene_1", index="type_0", niche="type_1").to_csv(path.with_suffix(".csv"), index=False)
adata.write_h5ad(path, compression="gzip")
