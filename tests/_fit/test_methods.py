import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import analyse, assert_same_results, by_triplet, fit, niches, planted, shared_file, simulate
from scipy import stats

import spide_scverse as spide

METHODS = {
    "moderated": {},
    "sandwich": {"method": "sandwich"},
    "ols": {"method": "two_stage"},
    "nb": {"method": "two_stage", "stage1": "nb"},
    "none": {"method": "mixed", "random": "none"},
    "intercept": {"method": "mixed"},
    "slope": {"method": "mixed", "random": "slope"},
}


@pytest.fixture(scope="module")
def responding():
    """gene_0 doubles in the treated type_0 cells, and gene_1 in all the treated cells."""
    adata = simulate(n_samples=12, patient_shift=0.15, n_genes=60)
    counts, treated = adata.X.toarray(), (adata.obs["condition"] == "treated").to_numpy()
    rng = np.random.default_rng(0)
    for gene, cells in enumerate([~treated & (adata.obs["cell_type"] == "type_0").to_numpy(), ~treated]):
        counts[cells, gene] = rng.binomial(counts[cells, gene], 0.5)
    adata.X = counts
    return adata


@pytest.mark.parametrize("name", METHODS)
def test_each_method_finds_niche_effects_and_flat_responses(responding, name):
    adata = analyse(responding.copy(), **METHODS[name])
    effects = planted(adata)
    assert (effects["pvalue"] < 0.01).all()
    # Least squares has the slope of log1p counts, which is flatter than that of the log mean.
    assert (effects["estimate"] / effects["truth"]).mean() == pytest.approx(0.42 if name == "ols" else 1, abs=0.04)
    assert spide.get.gene_fits(adata)["converged"].all()

    flat = spide.get.results(adata, test="celltype").set_index(["gene", "index_type"])
    doubled = flat.loc[[("gene_0", "type_0"), *(("gene_1", f"type_{k}") for k in range(3))]]
    assert (doubled["pvalue"] < 0.01).all() and doubled["log2fc"].mean() == pytest.approx(1, abs=0.2)
    rejected = (flat.drop(doubled.index)["pvalue"] < 0.05).mean()
    assert rejected > 0.3 if name == "none" else rejected < 0.1
    assert spide.get.results(adata, fdr=0.05).query("gene in ['gene_0', 'gene_1']").empty

    overall = spide.get.results(adata, test="overall").set_index("gene")
    n_cells = adata.obs["cell_type"].value_counts().sort_index()
    assert overall.loc["gene_0", "estimate"] == pytest.approx(
        np.average(flat.loc["gene_0", "estimate"].sort_index(), weights=n_cells), abs=1e-3
    )
    assert overall.index[0] == "gene_1"

    strongest = effects["pvalue"].idxmin()
    slopes = spide.get.slopes(adata, **dict(zip(["gene", "index", "niche"], strongest, strict=False)))
    assert slopes["estimate_without"].mean() == pytest.approx(effects.loc[strongest, "estimate"], rel=0.05)


@pytest.mark.parametrize("name", ["ols", "nb", "slope"])
def test_results_do_not_depend_on_blocks(adata, name):
    assert_same_results(analyse(adata.copy(), block_size=7, **METHODS[name]), analyse(adata, **METHODS[name]), 0.01)


def test_sandwich_is_a_t_test(adata):
    rows = spide.get.results(analyse(adata, method="sandwich", leakage=False))
    np.testing.assert_allclose(
        rows["pvalue"], 2 * stats.t.sf(abs(rows["estimate"] / rows["se"]), rows["df"]), rtol=1e-4
    )
    np.testing.assert_allclose(
        rows["ci_high"] - rows["estimate"], stats.t.isf(0.025, rows["df"]) * rows["se"], rtol=1e-3
    )


def test_two_stage_on_a_scaled_layer_matches_a_loop():
    adata = simulate(n_genes=6, n_pooled=1, n_condition=1)
    values = np.log1p(adata.X.toarray())
    adata.layers["scaled"] = values = (values - values.mean(0)) / values.std(0)
    analyse(adata, method="two_stage", layer="scaled", index="type_0")
    own = (adata.obs["cell_type"] == "type_0").to_numpy()
    patient, values = adata.obs["patient"][own], values[own]
    x = np.log1p(spide.get.niches(adata)[own])
    y = pd.Series(values[:, 2], x.index)
    variance = ((y - y.groupby(patient, observed=True).transform("mean")) ** 2).sum() / (len(y) - 8 - 4)
    fits = [sm.OLS(y[patient == p], sm.add_constant(x[patient == p])).fit() for p in patient.unique()]
    sd = (x["type_1"] - x["type_1"].groupby(patient, observed=True).transform("mean")).std(ddof=0)
    between = spide.get.variance_components(adata).set_index("niche_type").loc["type_1", "variance"] / sd**2
    weights = [1 / (variance * one.normalized_cov_params.loc["type_1", "type_1"] + between) for one in fits]
    slopes, share = np.array([one.params["type_1"] for one in fits]), weights / np.sum(weights)
    mean = sm.WLS(slopes, np.ones(8), weights).fit().params[0]
    bias_reduced = np.sqrt(((share * (slopes - mean)) ** 2 / (1 - share)).sum())
    row = by_triplet(spide.get.results(adata, test="pooled")).loc["gene_2", "type_0", "type_1", "pooled"]
    np.testing.assert_allclose(row[["estimate", "se"]].astype(float), [mean, bias_reduced], rtol=2e-3)


def test_variance_components_are_recovered():
    adata = simulate(n_samples=10, n_genes=100, patient_shift=0.4, n_pooled=0, n_condition=0)
    components = spide.get.variance_components(fit(niches(adata), method="mixed", random="slope", condition=None))
    by_term = components.groupby("term", observed=True)["variance"]
    assert by_term.mean()["intercept"] == pytest.approx(0.4**2, rel=0.1)
    assert by_term.max()["slope"] < 0.003


def test_between_df_without_a_condition(adata):
    df = {
        random: spide.get.results(
            analyse(adata, condition=None, index="type_0", df_method="between", **METHODS[random])
        )["df"]
        for random in ("intercept", "slope")
    }
    assert set(df["slope"]) == {7}
    assert set(df["intercept"]) == {(adata.obs["cell_type"] == "type_0").sum() - 5}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"method": "mixd"}, "Did you mean 'mixed'"),
        ({"random": "slope"}, "`random` is for method='mixed'"),
        ({"method": "mixed", "ridge": -1}, "at least 0"),
        ({"method": "two_stage", "stage1": "nb", "layer": "logged"}, "normalised"),
        ({"method": "mixed", "condition": "subtype"}, "one condition"),
    ],
)
def test_refusals(adata, arguments, words):
    adata.layers["logged"] = adata.X.log1p()
    with pytest.raises(ValueError, match=words):
        fit(niches(adata), **arguments)


@pytest.mark.parametrize("options", [{}, {"combine": "brown"}, {"procedure": "hierarchical"}])
def test_levels(options):
    adata = fit(niches(simulate(n_samples=12)))
    spide.tl.test(adata, **options)
    triplets, by_index, by_gene = (spide.get.results(adata, level=level) for level in ("triplet", "index", "gene"))
    assert by_gene["n_tests"].sum() == by_index["n_tests"].sum() == len(triplets)
    strongest = triplets.sort_values("pvalue").drop_duplicates("gene").set_index("gene").loc[by_gene["gene"]]
    assert by_gene["niche_type"].tolist() == strongest["niche_type"].tolist()
    one_way = (by_gene["direction"] != "mixed").to_numpy()
    assert ((by_gene["direction"] == "up").to_numpy() == (strongest["estimate"] > 0))[one_way].all()
    truth = adata.uns["truth"].query("test == 'condition'")
    assert len(by_gene.query("qvalue < 0.05")) >= 2
    assert set(by_gene.query("qvalue < 0.01")["gene"]) <= set(truth["gene"])
    if "procedure" in options:
        assert (triplets["qvalue"].to_numpy() >= by_gene.set_index("gene").loc[triplets["gene"], "qvalue"]).all()
    elif not options:
        tangents = np.tan(np.pi * (0.5 - triplets["pvalue"].clip(upper=0.99)))
        expected = stats.cauchy.sf(tangents.groupby([triplets["gene"], triplets["index_type"]], observed=True).mean())
        np.testing.assert_allclose(by_index["pvalue"].clip(upper=0.99), np.sort(expected), rtol=1e-3)


def test_a_gene_that_moves_both_ways_is_mixed():
    adata = simulate(triplets=pd.DataFrame({"gene": "gene_3", "index_type": ["type_0"], "niche_type": "type_1"}))
    other = simulate(
        triplets=pd.DataFrame({"gene": "gene_3", "index_type": ["type_1"], "niche_type": "type_0"}), effect=-0.6
    )
    adata.X = np.where((adata.obs["cell_type"] == "type_0").to_numpy()[:, None], adata.X.toarray(), other.X.toarray())
    analyse(adata)
    assert spide.get.results(adata, test="pooled", level="gene").iloc[0][["gene", "direction"]].tolist() == [
        "gene_3",
        "mixed",
    ]
    assert set(spide.get.results(adata, test="pooled", level="index")["direction"][:2]) == {"up", "down"}


def test_few_cells_in_one_arm_fake_no_flat_response():
    adata = simulate(n_samples=16, n_genes=150, mean_count=0.1, n_pooled=0, n_condition=0)
    thinned = adata.obs.eval("condition == 'treated' and cell_type == 'type_0'") & (np.arange(adata.n_obs) % 12 > 0)
    flat = spide.get.results(analyse(adata[~thinned].copy(), index="type_0"), test="celltype")
    dim = flat[flat["mean_count"] < flat["mean_count"].median()]
    assert abs(dim["stat"].mean()) < 0.4 and flat["qvalue"].min() > 0.05


@pytest.mark.parametrize("name", ["moderated", "ols", "nb", "slope"])
def test_odd_genes_and_a_type_absent_from_an_arm(name):
    adata = simulate(n_cells=250, n_pooled=0, n_condition=0)
    adata.X, treated = adata.X.toarray(), (adata.obs["condition"] == "treated").to_numpy()
    adata.X[5, 0], adata.X[:, 1], adata.X[treated, 2] = 10**6, 0, 0
    adata = analyse(adata[~treated | (adata.obs["cell_type"] != "type_2")].copy(), **METHODS[name])
    niche, flat = spide.get.results(adata), spide.get.results(adata, test="celltype")
    assert (
        len(niche) > 30 and niche["qvalue"].min() > 0.05 and "type_2" not in {*niche["niche_type"], *flat["index_type"]}
    )
    assert flat["qvalue"].min() > 0.05 and "gene_2" not in set(flat["gene"])
    assert "flat response" in set(spide.get.excluded(adata)["kind"])


def test_two_stage_keeps_its_level_when_patients_differ_in_noise():
    adata = simulate(n_samples=16, n_cells=200, n_genes=400, n_pooled=0, n_condition=0)
    keep = (adata.obs["condition"] == "control") | (np.arange(adata.n_obs) % 3 == 0)
    adata = adata[keep].copy()
    noise = np.where(adata.obs["condition"] == "treated", 3, 1)[:, None]
    adata.X = 20 + noise * np.random.default_rng(0).normal(size=adata.shape)
    assert (spide.get.results(analyse(adata, method="two_stage"))["pvalue"] < 0.05).mean() < 0.08


def test_two_stage_makes_no_calls_in_random_splits_of_real_patients():
    adata = ad.read_h5ad(shared_file("data/mibi_breast_20patients.h5ad"))
    adata.X = np.arcsinh(adata.to_df().to_numpy())
    niches(adata)
    for seed in (1, 3):
        adata.obs["condition"] = (np.random.default_rng(seed).permutation(20) % 2)[adata.obs["sample_id"].cat.codes]
        spide.tl.test(fit(adata, sample_key="sample_id", method="two_stage"))
        assert spide.get.results(adata, fdr=0.05).empty


@pytest.mark.parametrize("n_samples", [6, 12])
def test_the_mixed_flat_test_keeps_its_level(n_samples):
    adata = simulate(n_samples=n_samples, n_cells=300, n_genes=500, n_pooled=0, n_condition=0, mean_count=0.6)
    flat = spide.get.results(analyse(adata, method="mixed"), test="celltype")
    assert 0.03 < (flat["pvalue"] < 0.05).mean() < 0.065
