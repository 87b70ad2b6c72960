"""Genes that are not there: small panels, panels that differ between sections, and features that are not genes."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import analyse, assert_same_results, by_triplet, fit, niches, planted, simulate
from scipy import sparse

import spide_scverse as spide

RISING = pd.DataFrame({"gene": ["gene_0", "gene_1", "gene_2"], "index_type": "type_0", "niche_type": "type_1"})
METHODS = [{}, {"method": "two_stage"}, {"method": "two_stage", "stage1": "nb"}, {"method": "mixed"}]


@pytest.fixture(scope="module")
def rising():
    adata = simulate(n_samples=12, n_genes=200, triplets=RISING, effect=0.5, one_sided=0)
    adata.obs["total"] = np.ravel(adata.X.sum(1))
    return adata


def pair(adata):
    return spide.get.results(adata, test="pooled").query("index_type == 'type_0' and niche_type == 'type_1'")


@pytest.mark.parametrize("n_genes", [3, 10])
def test_a_small_panel_needs_a_size(rising, n_genes):
    adata = niches(rising[:, :n_genes].copy())
    with pytest.raises(ValueError, match=f"Only {n_genes} genes.*size_key"):
        fit(adata)
    with pytest.raises(ValueError, match="size_key"):
        spide.tl.composition(adata, sample_key="patient")
    with pytest.raises(ValueError, match="size_key"):
        spide.tl.regions(adata, groupby="subtype", library_key="section")
    effects = planted(analyse(adata, size_key="total"), "pooled")
    assert (effects["estimate"] / effects["truth"]).mean() == pytest.approx(1, abs=0.1)
    assert set(pair(adata).query("qvalue < 0.05")["gene"]) == set(RISING["gene"])
    slopes = spide.get.slopes(adata, gene="gene_0", index="type_0", niche="type_1", contrast="pooled")
    assert slopes["estimate_without"].mean() == pytest.approx(effects["estimate"].iloc[0], rel=0.01)


def test_the_smallest_panel_calls_no_gene_downward(rising):
    null = pair(analyse(rising[:, :16].copy())).query("gene not in @RISING.gene")
    assert abs(null["stat"].mean()) < 0.5 and null["qvalue"].min() > 0.05


def test_picked_genes_that_all_rise_are_not_centred_away():
    genes = RISING.iloc[[0] * 20].assign(gene=[f"gene_{number}" for number in range(20)])
    adata = simulate(n_genes=200, triplets=genes, effect=0.3, one_sided=0)
    adata.obs["total"] = np.ravel(adata.X.sum(1))
    effects = planted(analyse(adata[:, :24].copy(), size_key="total"), "pooled")
    assert (effects["estimate"] / effects["truth"]).mean() == pytest.approx(1, abs=0.1)


def test_a_type_that_expresses_few_genes_is_left_out(adata):
    adata.X = adata.X.toarray()
    adata.X[adata.obs["cell_type"] == "type_2", 5:] = 0
    assert "type_2" not in set(spide.get.results(analyse(adata))["index_type"])
    assert "expresses 5 genes" in spide.get.excluded(adata).query("kind == 'index type'")["reason"].item()
    assert len(spide.get.slopes(adata, gene="gene_1", index="type_1", niche="type_0")) == 8


def test_the_size_of_the_whole_panel_changes_nothing(adata, clean):
    adata.obs["total"] = np.ravel(adata.X.sum(1))
    assert_same_results(analyse(adata, size_key="total"), clean)


def test_sizes_that_are_not_totals_of_the_whole_panel(rising):
    adata = niches(rising[:, :5].copy())
    adata.obs["factor"], adata.obs["own"] = adata.obs["total"] / adata.obs["total"].mean(), np.ravel(adata.X.sum(1))
    with pytest.raises(ValueError, match="not a size factor"):
        fit(adata, size_key="factor")
    with pytest.raises(ValueError, match="before any genes are dropped"):
        fit(adata, size_key="own")


def joined(adata, lacks, n_genes):
    return ad.concat([adata[~lacks], adata[lacks, n_genes:]], join="outer")


@pytest.mark.parametrize("method", METHODS)
def test_a_panel_that_one_arm_lacks_makes_no_flat_calls(method):
    adata = simulate(n_genes=60, mean_count=0.3, n_pooled=0, n_condition=0)
    both = analyse(joined(adata, adata.obs["condition"] == "treated", 20), **method)
    flat, lacked = spide.get.results(both, test="celltype"), set(adata.var_names[:20])
    assert flat["qvalue"].min() > 0.05 and not lacked & set(flat["gene"]) and flat["gene"].nunique() > 35
    listed = spide.get.excluded(both).query("reason.str.contains('not measured')")
    assert set(listed["name"]) == lacked
    assert set(listed["reason"]) == {"not measured in 'P04-1', 'P05-1', 'P06-1', 'P07-1'"}


@pytest.mark.parametrize("method", METHODS)
def test_a_gene_is_tested_where_it_was_measured(method):
    adata = simulate(n_samples=12, n_genes=100, triplets=RISING, effect=0.4, one_sided=0)
    lacks = adata.obs["patient"].isin(["P00", "P01", "P06", "P07"])
    both, rest = analyse(joined(adata, lacks, 3), **method), analyse(adata[~lacks].copy(), **method)
    found, expected = (by_triplet(pair(of)).loc[RISING["gene"]] for of in (both, rest))
    np.testing.assert_allclose(found["estimate"], expected["estimate"], rtol=0.1)
    np.testing.assert_allclose(found[["mean_count", "detected"]], expected[["mean_count", "detected"]], rtol=1e-3)
    assert set(found["n_samples"]) == {8} and pair(both)["n_samples"].max() == 12
    found, expected = (
        spide.get.results(of, test="celltype").set_index(["gene", "index_type"]).loc["gene_0"].sort_index()
        for of in (both, rest)
    )
    assert (abs(found["estimate"] - expected["estimate"]) < 0.5 * expected["se"]).all()


def test_rare_genes_in_small_sections_count_as_measured():
    adata = analyse(simulate(n_sections=10, n_cells=50, n_genes=300, mean_count=0.03))
    assert not spide.get.excluded(adata)["reason"].str.contains("not measured").any()


def test_proteins_are_neither_genes_nor_depth(adata, clean):
    proteins = ad.AnnData(sparse.csr_matrix(np.random.default_rng(0).gamma(2, 300, (adata.n_obs, 2))), adata.obs[[]])
    proteins.var_names = ["CD3", "PanCK"]
    adata.var["feature_types"], proteins.var["feature_types"] = "Gene Expression", "Protein Expression"
    both = ad.concat([adata, proteins], axis=1, merge="first")
    assert_same_results(analyse(both), clean)
    assert (
        spide.get.excluded(both).query("name in ['CD3', 'PanCK']")["reason"].tolist()
        == ["not a gene, but 'Protein Expression'"] * 2
    )
    spide.tl.regions(both, groupby="subtype", library_key="section", progress=False)
    assert set(spide.get.results(both, test="regions")["gene"]) == set(adata.var_names)
