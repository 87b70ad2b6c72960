"""Gradients and ligands, which are each tested alone."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import analyse, assert_same_results, by_triplet, fit, niches, simulate
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

import spide_scverse as spide
from spide_scverse._fit import context

LIGAND = "gene_0 from type_0"
ADDED = {"gradients": "margin", "ligands": {"gene_0": "type_0"}}
MANY = {"ligands": {f"gene_{n}": "type_0" for n in range(6)}}
ON_MARGIN, ON_LIGAND, ON_DENSITY, LEAKS, SHARES_STATE = (f"gene_{n}" for n in range(10, 15))


def tissue(**arguments):
    """In type_1, one gene follows a margin and one a ligand. The other three named genes are traps."""
    adata, rng = simulate(**{"n_cells": 900, "n_pooled": 0, "n_condition": 0} | arguments), np.random.default_rng(0)
    counts, xy, section = adata.X.toarray(), adata.obsm["spatial"], adata.obs["section"].to_numpy()
    size, sender = counts.mean(1) / counts.mean(), (adata.obs["cell_type"] == "type_0").to_numpy()
    is_index, state = (adata.obs["cell_type"] == "type_1").to_numpy(), np.sin(xy[:, 0] / 40) * np.cos(xy[:, 1] / 50)
    adata.obs["margin"] = xy[:, 1] - pd.Series(xy[:, 1]).groupby(section).transform("mean").to_numpy()
    counts[:, 0] = rng.poisson(3 * size * sender * np.exp(state) * rng.gamma(1, 1, len(size)))
    counts[:, 13] = rng.poisson(size + 3 * counts[:, 0])
    counts[:, 14] = rng.poisson(3 * size * np.exp(state))
    adata.X = counts
    around = spide.get.niches(niches(adata, **ADDED))
    effects = 0.004 * around["margin"], 0.7 * np.log1p(around[LIGAND]), 2 * np.tanh(around["type_0"] / 5)
    for gene, effect in enumerate(effects, 10):
        counts[:, gene] = rng.poisson(2 * size * np.exp((effect - effect.mean()) * is_index))
    adata.X = counts + rng.binomial(counts[KDTree(xy).query(xy, [2])[1][:, 0]], 0.1)
    return adata


def rows(adata, niche, test="pooled"):
    table = spide.get.results(adata, test=test)
    return (
        table[table["niche_type"] == niche].astype({"gene": str, "index_type": str}).set_index(["gene", "index_type"])
    )


def calls(adata, niche, test="pooled"):
    return set(rows(adata, niche, test).query("qvalue < 0.05").index)


def assert_slopes_recovered(adata):
    for gene, niche, slope in ((ON_LIGAND, LIGAND, 0.7), (ON_MARGIN, "margin", 0.004)):
        found = rows(adata, niche).loc[(gene, "type_1")]
        assert abs(found["estimate"] - slope) < 2.5 * found["se"] < slope / 2


@pytest.fixture(scope="module")
def raw():
    return tissue()


@pytest.fixture(scope="module")
def analysed(raw):
    return analyse(raw.copy(), ADDED)


@pytest.fixture(params=["exact", "first look"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(context, "MIN_WORK_TO_SCREEN", np.inf if request.param == "exact" else 0)


@pytest.mark.parametrize("added", [ADDED, MANY | {"gradients": "margin"}], ids=["alone", "in a group"])
def test_planted_slopes_are_found_at_their_size_and_the_traps_are_not(raw, added, either_way):
    adata = analyse(raw.copy(), added)
    assert calls(adata, LIGAND) == {(ON_LIGAND, "type_1")} and calls(adata, "margin") == {(ON_MARGIN, "type_1")}
    assert_slopes_recovered(adata)
    assert not calls(adata, LIGAND, "condition") and not calls(adata, "margin", "condition")


def test_the_traps_do_go_with_the_ligand(raw, analysed):
    both = analyse(raw.copy(), ADDED, adjust=False), analysed
    total, adjusted = (rows(adata, LIGAND).loc[(ON_DENSITY, "type_1")] for adata in both)
    assert total["estimate"] > 0.3 and abs(adjusted["estimate"]) < 2.5 * adjusted["se"]
    for gene in (LEAKS, SHARES_STATE):
        trap = rows(analysed, LIGAND).loc[gene]
        assert (trap["estimate_uncorrected"] > 0.3).all()


@pytest.mark.parametrize("adjust", [True, False])
def test_a_slope_is_that_of_a_regression_with_or_without_the_types(adjust):
    adata, rng = niches(simulate(n_cells=1500, n_pooled=0, n_condition=0)), np.random.default_rng(0)
    types, counts = np.log1p(spide.get.niches(adata)), adata.X.toarray()
    adata.obs["stain"], depth = types["type_0"] + rng.normal(0, 0.4, adata.n_obs), counts[:, 1:].mean(1)
    counts[:, 0] = rng.poisson(depth * np.exp(0.3 * adata.obs["stain"] - 0.5 * types["type_0"]))
    adata.X, own = counts, (adata.obs["cell_type"] == "type_1").to_numpy()
    columns = pd.get_dummies(adata.obs["section"], dtype=float).join([adata.obs["stain"], *[types] * adjust])
    expected = sm.GLM(counts[own, 0], columns[own], sm.families.Poisson(), exposure=depth[own]).fit().params["stain"]
    found = rows(analyse(adata, {"gradients": "stain"}, adjust=adjust), "stain").loc[("gene_0", "type_1")]
    assert abs(found["estimate"] - expected) < 0.7 * found["se"] < 0.03


@pytest.mark.parametrize("arguments", [{}, {"index": "type_1"}])
def test_the_cell_types_rows_stay_as_they_were(raw, arguments):
    both = (analyse(raw.copy(), {"sigma": (20, 30)} | added, **arguments) for added in ({}, ADDED | MANY))
    before, after = both
    for test in ("pooled", "condition"):
        expected, found = (by_triplet(spide.get.results(adata, test=test)) for adata in (before, after))
        pd.testing.assert_frame_equal(found.loc[expected.index], expected)
    for test in ("celltype", "overall"):
        pd.testing.assert_frame_equal(*(spide.get.results(adata, test=test) for adata in (before, after)))


def test_a_sender_that_is_not_asked_for_still_guards_and_is_not_reported(raw):
    adata = analyse(raw.copy(), ADDED, index="type_1")
    assert calls(adata, LIGAND) == {(ON_LIGAND, "type_1")}
    for table in (spide.get.gene_fits, spide.get.summary, spide.get.lambda_by_celltype, spide.get.results):
        assert set(table(adata).reset_index()["index_type"]) == {"type_1"}
    spide.tl.calibrate(adata, n=1, rng=0, progress=False)


def test_a_ligand_is_tested_neither_as_its_own_target_nor_in_its_sender(raw):
    tested = rows(analyse(raw.copy(), MANY), "gene_3 from type_0").reset_index()
    assert set(tested["index_type"]) == {"type_1", "type_2"} and "gene_3" not in set(tested["gene"])
    assert "gene_4" in set(tested["gene"])


def test_a_gradient_has_no_bandwidth_and_any_units(raw, analysed):
    adata = raw.copy()
    adata.obs["margin"] = adata.obs["margin"] * 1e-9 + 1e-6
    found = rows(analyse(adata, {"gradients": "margin", "sigma": (10, 30, 50)}), "margin").sort_index()
    expected = rows(analysed, "margin").sort_index()
    assert found["sigma"].isna().all() and found["n_bandwidths"].max() == 1
    np.testing.assert_allclose(found["stat"], expected["stat"], atol=0.03)
    np.testing.assert_allclose(found["ci_high"] * 1e-9, expected["ci_high"], atol=2e-5)


def test_a_section_without_the_gradient_contributes_nothing_and_is_listed(raw):
    adata, first = raw.copy(), raw.obs["section"].iloc[0]
    adata.obs.loc[adata.obs["section"] == first, "margin"] = np.nan
    found = rows(analyse(adata, ADDED), "margin").loc[(ON_MARGIN, "type_1")]
    expected = rows(analyse(raw[raw.obs["section"] != first].copy(), ADDED), "margin").loc[(ON_MARGIN, "type_1")]
    assert found["n_samples"] == 7 and found["estimate"] == pytest.approx(expected["estimate"], rel=0.01)
    assert spide.get.excluded(adata).query("kind == 'section'")["name"].tolist() == [first]
    assert spide.get.slopes(adata, gene=ON_MARGIN, index="type_1", niche="margin")["slope"].isna().sum() == 1
    triplet = {"gene": ON_MARGIN, "index": "type_1", "niche": "margin"}
    for plot in (spide.pl.gradient, spide.pl.triplet, spide.pl.slopes, spide.pl.spatial):
        assert "along margin" in plot(adata, **triplet).get_title()
    assert spide.pl.niche(adata, niche="margin").get_title() == "margin niche"


@pytest.mark.parametrize(
    ("cohort", "arguments"),
    [
        ({"design": "paired"}, {}),
        ({"design": "continuous"}, {"covariates": "area", "within": "subtype"}),
        ({"design": "three_groups", "n_samples": 9}, {"reference": "control"}),
        ({"design": "paired_groups", "n_cells": 500}, {"interaction": "group"}),
        ({}, {"method": "mixed", "random": "slope"}),
        ({}, {"method": "two_stage", "stage1": "nb"}),
    ],
)
def test_every_design_and_method(cohort, arguments):
    adata = analyse(tissue(**cohort), ADDED, **arguments)
    assert_slopes_recovered(adata)
    for niche in (LIGAND, "margin"):
        assert len(rows(adata, niche, "condition")) > 50 and not calls(adata, niche, "condition")


def test_a_slope_in_one_arm_is_a_condition_call(raw):
    adata = raw.copy()
    adata.obs["margin"] *= np.where(adata.obs["condition"] == "treated", 1, -1)
    assert calls(analyse(adata, ADDED, adjust=False), "margin", "condition") == {(ON_MARGIN, "type_1")}


def test_one_cell_type_is_enough_for_a_gradient(raw):
    adata = analyse(raw[raw.obs["cell_type"] == "type_1"].copy(), {"gradients": "margin"}, adjust=False)
    assert (ON_MARGIN, "type_1") in calls(adata, "margin")
    slopes = spide.get.slopes(adata, gene=ON_MARGIN, index="type_1", niche="margin")
    assert slopes["slope"].mean() == pytest.approx(0.004, rel=0.1)


def test_the_later_steps_after_saving(analysed, tmp_path):
    analysed.copy().write_h5ad(tmp_path / "saved.h5ad")
    adata = ad.read_h5ad(tmp_path / "saved.h5ad")
    assert_same_results(adata, analysed)
    slopes = spide.get.slopes(adata, gene=ON_LIGAND, index="type_1", niche=LIGAND, contrast="pooled")
    estimate = rows(adata, LIGAND).loc[(ON_LIGAND, "type_1"), "estimate"]
    assert slopes["estimate_without"].mean() == pytest.approx(estimate, rel=0.01)
    spide.tl.gene_sets(adata, net={"some": adata.var_names[15:27]}, progress=False)
    assert {LIGAND, "margin"} <= set(spide.get.results(adata, test="gene_sets")["niche_type"])
    spide.tl.calibrate(adata, n=2, rng=0, progress=False)
    assert rows(adata, "margin")["empirical_fdp"].notna().all()
    spide.tl.composition(adata, sample_key="patient", progress=False)
    assert set(spide.get.results(adata, test="composition")["niche_type"]) == {"type_0", "type_1", "type_2"}


def test_the_curves_are_the_arms_means_of_the_patients(analysed):
    ax = spide.pl.gradient(analysed, gene=ON_MARGIN, index="type_1", niche="margin", n_bins=3)
    arms = [line for line in ax.lines if line.get_gid() == "arm"]
    assert len(arms) == 2
    for arm in arms:
        own = [line for line in ax.lines if line.get_gid() not in (None, "arm") and line.get_color() == arm.get_color()]
        np.testing.assert_allclose(arm.get_ydata(), np.mean([line.get_ydata() for line in own], 0))
        assert np.polyfit(arm.get_xdata(), np.log(arm.get_ydata()), 1)[0] == pytest.approx(0.004, rel=0.25)


def test_a_ligand_niche_is_a_kernel_sum_and_a_complex_its_scarcest_part(raw):
    named = {"gene_0": "type_0", "gene_1": "type_0", "gene_0_gene_1": "type_0"}
    found, counts = spide.get.niches(niches(raw.copy(), ligands=named, edge="none")), raw.X
    given = counts[:, 0] / counts.sum(1) * (sender := raw.obs["cell_type"] == "type_0").to_numpy()
    first = (raw.obs["section"] == raw.obs["section"].iloc[0]).to_numpy()
    kernel = np.exp(-cdist(raw.obsm["spatial"][first], raw.obsm["spatial"][first], "sqeuclidean") / 1800) / 2
    np.testing.assert_allclose(found[LIGAND][first], kernel @ given[first] / given[sender].mean(), atol=2e-3)
    np.testing.assert_array_equal(found.iloc[:, -1], found.iloc[:, -3:-1].min(axis=1))


def test_a_table_takes_ligands_from_the_types_that_express_them_and_lists_receptors(raw):
    pairs = [("gene_0", "gene_20_gene_21"), ("gene_0", "gene_22"), ("gene_0", "CXCR4"), ("CXCL12", "gene_23")]
    adata, resource = raw.copy(), pd.DataFrame(pairs * 2, columns=["ligand", "receptor"])
    adata.X[adata.obs["cell_type"] == "type_1", 22] = 0
    analyse(adata, {"ligands": resource})
    assert spide.get.niches(adata).columns[3:].tolist() == [LIGAND]
    found = spide.get.ligand_receptor(adata, resource=resource, test="pooled")
    shown = found[["gene", "index_type", "ligand", "sender", "receptor", "n_receptors_on_panel"]].to_numpy().tolist()
    assert shown == [[ON_LIGAND, "type_1", "gene_0", "type_0", "gene_20_gene_21", 2]]
    assert spide.get.ligand_receptor(adata, resource=resource[1:3], test="pooled")["receptor"].isna().tolist() == [True]
    assert spide.get.ligand_receptor(adata, resource=resource).empty


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gradients": "subtype"}, "needs numbers"),
        ({"gradients": "age"}, "does not vary within any section"),
        ({"gradients": "endless"}, "infinite"),
        ({"gradients": "type_0"}, "Two niches"),
        ({"ligands": {"gene_0": "typ_0"}}, "Did you mean"),
        ({"ligands": {"CXCL12": "type_0"}}, "not among the genes"),
        ({"ligands": pd.DataFrame({"ligand": ["CXCL12"], "receptor": ["CXCR4"]})}, "this species"),
        ({"ligands": pd.DataFrame({"from": ["gene_0"]})}, "columns 'ligand' and 'receptor'"),
    ],
)
def test_refusals(adata, arguments, message):
    adata.obs["endless"], adata.obs["type_0"] = np.inf, adata.obs["area"]
    with pytest.raises(ValueError, match=message):
        niches(adata, **arguments)
    assert "spide" not in adata.uns


def test_a_gradient_that_has_changed_is_noticed(analysed):
    adata = analysed.copy()
    adata.obs["margin"] = adata.obs["margin"].clip(-50, 50)
    with pytest.raises(ValueError, match="has changed since the niches"):
        fit(adata)


def test_a_gradient_cannot_be_a_covariate_too(analysed):
    with pytest.raises(ValueError, match="a gradient and a covariate"):
        fit(analysed.copy(), covariates="margin")


def test_a_gene_of_the_ligands_programme_is_not_called_where_the_sender_lacks_it(raw, monkeypatch):
    adata, rng, (x, y) = raw.copy(), np.random.default_rng(1), raw.obsm["spatial"].T
    mean = 3 * adata.X.mean(1) / adata.X.mean() * np.exp(np.sin(x / 40) * np.cos(y / 50))
    adata.X[:, 15:18] = rng.poisson(mean[:, None], (adata.n_obs, 3))
    adata.X[:, 17] *= adata.obs["cell_type"] == "type_1"
    assert rows(analyse(adata, ADDED), LIGAND).loc[("gene_17", "type_1"), "pvalue"] > 0.05
    monkeypatch.setattr("spide_scverse._results.shared_state.PROGRAMME_SHARE", (2, 3))
    spide.tl.test(adata)
    assert rows(adata, LIGAND).loc[("gene_17", "type_1"), "pvalue"] < 0.005
