import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import ORACLES, analyse, fit, niches, simulate
from scipy import stats

import spide_scverse as spide


def section(**arguments):
    defaults = {"n_cells": 900, "n_genes": 60, "n_condition": 6, "effect": 1, "mean_count": 2, "spatial_field": 0.3}
    return spide.datasets.simulate(design="regions", **defaults | {"field_range": 100, "rng": 0} | arguments)


def regions(adata, **arguments):
    spide.tl.regions(adata, **{"groupby": "region", "library_key": "section", "progress": False} | arguments)
    return spide.get.results(adata, test="regions").astype({"gene": str, "region": str}).set_index(["gene", "region"])


@pytest.mark.parametrize("n_sections", [1, 3])
def test_wald_matches_statsmodels_gee(n_sections):
    adata = section(n_cells=400, n_sections=n_sections)
    adata.obs["area"] = np.random.default_rng(0).normal(size=adata.n_obs) + adata.obs["region"].cat.codes
    spide.tl.spatial_blocks(adata, library_key="section")
    rows, obs = regions(adata, method="wald", covariates="area"), adata.obs
    design = np.column_stack([pd.get_dummies(obs["section"]), obs["area"], obs["region"].cat.codes]).astype(float)
    for (gene, _), row in rows.iloc[::10].iterrows():
        family, offset = sm.families.NegativeBinomial(alpha=row["dispersion"]), np.log(np.ravel(adata.X.sum(1)))
        counts = adata[:, gene].X.toarray().ravel()
        expected = sm.GEE(counts, design, obs["spide_block"].cat.codes.to_numpy(), family=family, offset=offset).fit()
        assert row["estimate"] == pytest.approx(expected.params[-1], abs=0.01 * row["se"])
        assert row["se"] == pytest.approx(expected.bse[-1], rel=0.005)
        assert row["stat"] == pytest.approx(expected.tvalues[-1], rel=0.005, abs=0.01)


def test_glmm_matches_glmmtmb():
    spots, expected = pd.read_csv(ORACLES / "spatial_spots.csv").rename(index=str), pd.read_csv(ORACLES / "spatial.csv")
    adata = ad.AnnData(
        spots.filter(like="gene_"), spots[["region", "size"]], obsm={"spatial": spots[["x", "y"]].to_numpy()}
    )
    rows = regions(adata, method="glmm", library_key=None, size_key="size").loc[expected["gene"]].reset_index()
    assert (abs(rows["estimate"] - expected["estimate"]) < 0.1 * expected["se"]).all()
    # Quasi-likelihood understates variances at low counts, and the last gene has a mean of 1.5.
    assert (abs(rows["se"] / expected["se"] - 1) < [0.05, 0.05, 0.05, 0.15]).all()
    np.testing.assert_allclose(
        rows[["field_variance", "field_range"]], expected[["field_variance", "field_range"]], rtol=0.3
    )


@pytest.mark.parametrize("method", ["score", "wald", "glmm"])
def test_planted_effects_are_recovered(method):
    adata = section(n_regions=3, n_genes=30 if method == "glmm" else 200, n_condition=4)
    adata.obs["size"] = np.ravel(adata[:, ~adata.var_names.isin(adata.uns["truth"]["gene"])].X.sum(1))
    rows = regions(adata, method=method, reference="region_0", size_key="size")
    truth = adata.uns["truth"].astype({"gene": str, "region": str}).set_index(["gene", "region"])["estimate"]
    assert set(rows["contrast"]) == {"region_1 - region_0", "region_2 - region_0"}
    assert (rows["estimate"][truth.index] / truth).mean() == pytest.approx(1, abs=0.1)
    assert (rows["pvalue"][truth.index] < 0.02).all()


def test_the_score_test_keeps_its_level_where_wilcoxon_does_not():
    adata = section(n_genes=1000, n_condition=0, spatial_field=0.7)
    assert 0.03 < (regions(adata)["pvalue"] < 0.05).mean() < 0.07
    shares, inside = adata.X.toarray() / np.asarray(adata.X.sum(1)), adata.obs["region"] == "region_1"
    assert (stats.mannwhitneyu(shares[inside], shares[~inside]).pvalue < 0.05).mean() > 0.15


def test_the_simulated_field_has_its_covariance():
    rows = regions(
        section(n_cells=289, n_genes=30, n_condition=0, mean_count=20, spatial_field=1, field_range=200), method="glmm"
    )
    assert rows[["field_variance", "field_range"]].median().tolist() == pytest.approx([1, 200], rel=0.25)


def test_patients_can_be_the_clusters():
    adata = section(n_cells=200, n_sections=8)
    adata.obs["patient"] = adata.obs["section"].cat.codes // 2
    by_section, by_patient = (regions(adata, sample_key=name) for name in ("section", "patient"))
    assert by_section["df"].median() == pytest.approx(7, abs=0.2) and by_patient["df"].median() == pytest.approx(
        3, abs=0.1
    )
    assert set(by_section.reset_index()["gene"][:6]) == set(adata.uns["truth"]["gene"])


def test_a_covariate_takes_what_it_explains():
    adata, rng = section(n_condition=0), np.random.default_rng(0)
    adata.obs["is_t_cell"] = rng.random(adata.n_obs) < 0.2 + 0.6 * adata.obs["region"].cat.codes
    adata.X = adata.X.toarray()
    adata.X[:, 0] = rng.poisson(adata.X.mean(1) * np.where(adata.obs["is_t_cell"], 2, 0.2))
    crude, adjusted = (regions(adata, covariates=names).loc["gene_0", "region_1"] for names in (None, "is_t_cell"))
    assert crude["estimate"] > 0.8 and abs(adjusted["estimate"]) < 0.15


def test_untidy_input_gives_the_same_result(tmp_path):
    adata = section(n_regions=3)
    expected = regions(adata.copy())
    assert set(expected["contrast"]) == {f"region_{r} - rest" for r in range(3)}
    shuffled = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    shuffled.obsm["spatial"], shuffled.X = shuffled.obsm["spatial"] * 4 + 1e6, shuffled.X.tocsc().astype(np.float32)
    shuffled.write_h5ad(tmp_path / "section.h5ad")
    pd.testing.assert_frame_equal(regions(ad.read_h5ad(tmp_path / "section.h5ad", backed="r")), expected, rtol=1e-3)
    regions(adata)
    adata.write_h5ad(tmp_path / "done.h5ad")
    loaded = ad.read_h5ad(tmp_path / "done.h5ad")
    assert spide.get.results(loaded).to_csv() == spide.get.results(adata).to_csv() and spide.get.excluded(loaded).empty


def test_genes_that_one_side_lacks():
    adata = section()
    adata.X = adata.X.toarray()
    adata.X[(adata.obs["region"] == "region_1").to_numpy(), 0] = adata.X[:, 1] = 0
    row = regions(adata).loc["gene_0", "region_1"]
    assert row["pvalue"] < 0.001 and row["estimate"] < -3 and row["se"] > 2
    assert spide.get.excluded(adata)["name"].tolist() == ["gene_1"]


def test_a_region_in_one_cluster_is_not_tested():
    adata = section()
    adata.obs["region"] = np.where(adata.obsm["spatial"].max(1) < 400, "corner", adata.obs["region"])
    with pytest.warns(UserWarning, match="'corner'.*too few clusters"):
        assert set(regions(adata, reference="region_0").reset_index()["region"]) == {"region_1"}
    assert spide.get.excluded(adata)[["kind", "name", "n_cells"]].to_numpy().tolist() == [["region", "corner", 16]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"groupby": "section"}, "shares no section"),
        ({"covariates": "copy"}, "covariates determine it"),
        ({"sample_key": "section"}, "too few clusters"),
        ({"reference": "region_9"}, "Did you mean"),
        ({"groupby": "spot"}, "not cells"),
        ({"spatial_key": "stray"}, "stray coordinates"),
        ({"layer": "logged"}, "normalised"),
    ],
)
def test_refusals(arguments, words):
    adata = section(n_sections=2, n_cells=200)
    adata.obs["copy"], adata.obs["spot"], adata.layers["logged"] = adata.obs["region"], adata.obs_names, adata.X.log1p()
    adata.obsm["stray"] = adata.obsm["spatial"] + 1e9 * (np.arange(adata.n_obs) == 3)[:, None]
    with pytest.raises(ValueError, match=words):
        regions(adata, **arguments)
    assert "spide" not in adata.uns


def test_blocks_stand_in_for_patients():
    cohort = simulate(n_samples=2, n_cells=5000, n_condition=0)
    adata = cohort[cohort.obs["patient"] == "P00"].copy()
    spide.tl.spatial_blocks(adata, library_key=None)
    analyse(adata, sample_key="spide_block", condition=None)
    calls = spide.get.results(adata, fdr=0.05)
    assert len(calls) >= 3 and set(calls.query("qvalue < 0.01")["gene"]) <= set(adata.uns["truth"]["gene"])
    assert set(calls["n_samples"]) <= {7, 8} and "about these sections only" in repr(spide.get.summary(adata))


def test_blocks_replicate_only_a_condition_within_sections(adata):
    spide.tl.spatial_blocks(adata, library_key="section", n_blocks=2)
    assert (adata.obs.groupby("spide_block", observed=True)["section"].nunique() == 1).all()
    with pytest.raises(ValueError, match="cannot be the replicates of 'condition'"):
        fit(niches(adata), sample_key="spide_block")
    assert len(spide.get.results(analyse(adata, sample_key="spide_block", condition="subtype"))) > 200
    with pytest.raises(ValueError, match="would be lost"):
        spide.tl.spatial_blocks(adata, library_key="section", key_added="patient")


@pytest.mark.parametrize("halves", [False, True])
def test_the_score_test_keeps_its_level_under_a_far_field(halves):
    rejected = []
    for seed in range(10):
        adata = section(n_cells=1600, n_genes=300, n_condition=0, spatial_field=0.58, field_range=800, rng=seed)
        if halves:
            adata.obs["region"] = adata.obsm["spatial"][:, 0] > 1950
        rejected.append((regions(adata)["pvalue"] < 0.05).mean())
    assert 0.03 < np.mean(rejected) < 0.065


@pytest.mark.parametrize("method", ["score", "glmm"])
def test_bright_genes_that_differ_do_not_move_the_others(method):
    adata = section(n_genes=200, n_condition=0)
    adata.X, inside = adata.X.toarray(), (adata.obs["region"] == "region_1").to_numpy()
    adata.X[:, :3] = np.random.default_rng(0).poisson(
        adata.X.mean(1, keepdims=True) * np.where(inside, 60, 15)[:, None], (adata.n_obs, 3)
    )
    rows = regions(adata, method=method, genes=adata.var_names[:30] if method == "glmm" else None)["estimate"]
    assert rows[adata.var_names[:3]].mean() == pytest.approx(np.log(4), abs=0.05)
    assert abs(rows.drop(adata.var_names[:3]).mean()) < 0.03
