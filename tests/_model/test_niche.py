from dataclasses import replace

import anndata as ad
import numpy as np
import pytest
from helpers import fit, niches, simulate

import spide_scverse as spide
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import niche_values
from spide_scverse._model.niche import Niche


def test_a_column_that_is_no_cell_type_and_has_no_bandwidth_is_a_niche(tmp_path):
    adata, rng = niches(simulate(), sigma=(20, 40)), np.random.default_rng(0)
    gradient, counts = rng.normal(0, 2, adata.n_obs).astype(np.float32), adata.X.toarray()
    counts[:, 0] = rng.poisson(counts.mean(1) * np.exp(0.2 * gradient))
    adata.X, info = counts, store.read_niche_info(adata, "spide")
    values = [np.column_stack([niche_values(adata, "spide", sigma), gradient]) for sigma in info.sigmas]
    info = replace(info, niches=[*info.niches, Niche("gradient", transform="identity", has_bandwidth=False)])
    store.write_niches(adata, "spide", info, adata.obsm["spide_position"], values)
    spide.tl.test(fit(adata))
    adata.write_h5ad(tmp_path / "saved.h5ad")
    adata = ad.read_h5ad(tmp_path / "saved.h5ad")

    rows = spide.get.results(adata, test="pooled", fdr=0.05).query("niche_type == 'gradient'")
    assert rows["gene"].tolist() == ["gene_0"] * 3 and rows["sigma"].isna().all()
    np.testing.assert_allclose(rows["estimate"], 0.2, atol=0.03)
    slopes = spide.get.slopes(adata, gene="gene_0", index="type_0", niche="gradient")
    assert slopes["slope"].mean() == pytest.approx(0.2, abs=0.03)
