import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import analyse, assert_same_results, by_triplet, fit, niches, shared_file, simulate
from statsmodels.stats.multitest import multipletests

import spide_scverse as spide
from spide_scverse._fit import plan
from spide_scverse._run import scheduler


def test_the_toy_cohort_at_the_defaults(capsys):
    adata = spide.datasets.toy()
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section")
    spide.tl.fit(adata, sample_key="patient", condition="response", reference="non-responder")
    spide.tl.test(adata)
    assert "%|" in capsys.readouterr().err
    truth = by_triplet(adata.uns["truth"]).index
    for test in ("condition", "pooled"):
        true = by_triplet(spide.get.results(adata, test=test, fdr=0.05)).index.isin(truth)
        assert true.sum() >= 7 and (~true).sum() <= 2


def test_block_sizes_and_threads_change_nothing(adata, monkeypatch):
    monkeypatch.setattr(plan, "PILOT_GENES", 16)
    threads, expected = torch.get_num_threads(), analyse(adata.copy(), n_jobs=1)
    monkeypatch.setattr(scheduler, "BYTES_PER_READ", 20_000)
    for arguments in ({"block_size": 1}, {"block_size": 7, "n_jobs": 3}):
        assert_same_results(analyse(adata, **arguments), expected)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("method", [{}, {"method": "mixed"}, {"method": "two_stage"}])
def test_threads_that_share_one_index_type_give_identical_results(adata, method):
    arguments = {"index": "type_0", "block_size": 9, **method}
    one, four = (analyse(adata.copy(), {"sigma": [20, 30, 50]}, n_jobs=n_jobs, **arguments) for n_jobs in (1, 4))
    assert len(spide.get.results(one)) and spide.get.results(one).equals(spide.get.results(four))


def test_named_genes_and_niches_choose_only_what_is_reported(adata, clean):
    found = by_triplet(spide.get.results(analyse(adata, genes=["gene_3", "gene_6"], niche="type_1")))
    assert len(found) == 4
    pd.testing.assert_series_equal(found["pvalue"], by_triplet(spide.get.results(clean)).loc[found.index, "pvalue"])
    np.testing.assert_allclose(found["qvalue"], multipletests(found["pvalue"] / found["weight"], method="fdr_bh")[1])


def test_a_named_gene_is_tested_below_the_usual_detection():
    adata = simulate(n_cells=800)
    dense = adata.X.toarray()
    dense[:, 0] = np.random.default_rng(0).random(adata.n_obs) < 0.015
    adata.X = dense
    assert "gene_0" not in set(spide.get.results(analyse(adata), test="pooled")["gene"])
    assert set(spide.get.results(analyse(adata, genes="gene_0"), test="pooled")["gene"]) == {"gene_0"}


def test_index_chooses_the_types(adata):
    found = by_triplet(spide.get.results(analyse(adata, index="type_1", leakage=False)))
    expected = by_triplet(spide.get.results(analyse(adata, leakage=False))).query("index_type == 'type_1'")
    pd.testing.assert_series_equal(found["estimate"], expected["estimate"], atol=1e-4)


def test_a_merged_niche_is_a_sum_and_not_tested_in_its_own_types(adata, clean):
    analyse(adata, {"merge": {"both": ["type_1", "type_2"]}})
    merged, separate = spide.get.niches(adata), spide.get.niches(clean)
    assert merged.columns.tolist() == ["type_0", "both"]
    np.testing.assert_allclose(merged["both"], separate["type_1"] + separate["type_2"], rtol=1e-5)
    pairs = spide.get.results(adata)[["index_type", "niche_type"]].itertuples(index=False)
    assert set(pairs) == {("type_0", "both"), ("type_1", "type_0"), ("type_2", "type_0")}


def test_min_samples_stops_testing_a_type(adata):
    adata = fit(niches(adata[~adata.obs.eval("cell_type == 'type_2' and patient == 'P00'")].copy()))
    spide.tl.test(adata, min_samples=8)
    assert set(spide.get.results(adata)["index_type"]) == {"type_0", "type_1"}
    assert spide.get.excluded(adata).query("kind == 'index type'")["name"].tolist() == ["type_2"]


def test_sections_of_mouse_hypothalamus():
    adata = ad.read_h5ad(shared_file("data/merfish_hypothalamus_2mice.h5ad"))
    results = spide.get.results(analyse(adata, sample_key="section", condition=None))
    assert results["index_type"].nunique() == 9 and results["pvalue"].between(0, 1).all()
    assert "did not converge" not in " ".join(spide.get.excluded(adata)["reason"])


def test_a_single_pair_of_types_keeps_its_level():
    adata = simulate(n_samples=6, n_cells=300, n_types=2, n_genes=1000, n_pooled=0, n_condition=0)
    pvalues = spide.get.results(analyse(adata, index="type_0"))["pvalue"]
    assert len(pvalues) > 950 and (pvalues < 0.05).mean() < 0.07 and pvalues.min() > 5e-5
