import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from helpers import analyse, assert_same_results, by_triplet, fit, niches, planted, simulate
from hypothesis import given
from hypothesis import strategies as st

import spide_scverse as spide
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign
from spide_scverse._cells.evidence import INTERCEPT_RIDGE, NUISANCE_RIDGE, Tiles
from spide_scverse._cells.mixture import Mixture
from spide_scverse._stats.centring import explained_by

SPOTS = {"cluster_key": None, "proportions_key": "proportions", "sigma": 150}


def simulate_spots(**arguments):
    return simulate(**{"spots": True, "n_cells": 300, "mean_count": 5, "n_genes": 60, "effect": 0.5} | arguments)


@pytest.fixture(scope="module")
def spots():
    return analyse(simulate_spots(leakage=0.1), SPOTS)


@given(st.integers(0, 1000))
def test_evidence_matches_a_dense_mixed_model(seed):
    rng, n, cpu = np.random.default_rng(seed), 90, torch.device("cpu")
    stratum, tile, part = np.arange(n) // 45, np.arange(n) // 9, np.array([[0, 2], [1, 0], [2, 1], [2, 2]])
    columns, exposure, profiles = rng.normal(size=(n, 3)), rng.gamma(1, 1, (n, 4)), rng.gamma(4, 1, (4, 2))
    counts = rng.poisson(exposure @ profiles * rng.lognormal(0, 0.4, (10, 2))[tile])
    design = CellDesign.of(columns, stratum, stratum, cpu)
    block, tensors = Block.of(design, counts), (design.slabs.lay_out(exposure).float(), torch.tensor(profiles).float())
    mixture = Mixture.of(block, *tensors, torch.tensor(part))
    found = mixture.evidence(block, Tiles.of(tile, stratum, design), 2)[0]

    is_spot = design.slabs.item < n
    for gene, unit in np.ndindex(2, 2):
        own, ridge = stratum == unit, np.repeat([INTERCEPT_RIDGE, NUISANCE_RIDGE], 3)
        parts, w, r = (v.numpy()[is_spot][own][..., gene] for v in (mixture.parts, mixture.weights, mixture.residuals))
        z = np.hstack([parts * column[:, None] for column in np.c_[np.ones(n), columns][own].T])
        precision = np.linalg.inv(np.diag(1 / w) + found.tile_variance[gene].item() * (tile[own, None] == tile[own]))
        precision = np.linalg.inv(np.linalg.inv(precision) + z[:, :6] / ridge @ z[:, :6].T)
        np.testing.assert_allclose(found.information[gene, unit], z[:, 6:].T @ precision @ z[:, 6:], atol=0.01)
        np.testing.assert_allclose(found.weighted_slopes[gene, unit], z[:, 6:].T @ precision @ (r / w), atol=0.02)


def test_the_regression_over_genes_matches_statsmodels_and_ignores_true_effects():
    rng = np.random.default_rng(0)
    columns, variance, background = rng.gamma(1, 1, (500, 2)), rng.uniform(0.002, 0.004, 500), np.ones(500, bool)
    estimate = columns @ [0.05, -0.02] + rng.normal(0, variance**0.5)
    expected = sm.WLS(estimate, sm.add_constant(columns), 1 / variance).fit().params[1:]
    estimate[:25] += 1
    found = explained_by(columns, estimate, variance, background)
    np.testing.assert_allclose(found, (columns - np.median(columns, 0)) @ expected, atol=0.015)


@pytest.mark.parametrize(
    ("cohort", "arguments"),
    [
        ({}, {}),
        ({"n_types": 8, "n_cells": 500}, {}),
        ({"n_sections": 2}, {"covariates": "age", "method": "sandwich"}),
        ({"design": "three_groups", "n_samples": 12}, {"reference": "control"}),
        ({"design": "continuous"}, {}),
        ({"design": "paired"}, {"reference": "before"}),
        ({"design": "paired_groups"}, {"reference": "before", "interaction": "group"}),
    ],
)
def test_effects_are_found_in_the_right_type(cohort, arguments):
    adata = analyse(simulate_spots(**{"n_samples": 10, "one_sided": 0} | cohort), SPOTS, **arguments)
    for test in ("pooled", "condition"):
        rows, calls = planted(adata, test), by_triplet(spide.get.results(adata, test=test, fdr=0.05))
        assert (rows["pvalue"] < 0.01).mean() >= 0.5
        assert len(calls.index.difference(rows.index)) <= 1


def test_estimates_are_right_with_the_true_weights():
    adata = simulate_spots(n_samples=12, n_types=5, n_genes=200, n_pooled=15, n_condition=15, one_sided=0)
    analyse(adata, SPOTS | {"proportions_key": "true_proportions"})
    for test in ("pooled", "condition"):
        assert planted(adata, test).eval("estimate / truth").median() == pytest.approx(1, abs=0.15)


def test_swapped_markers_are_not_called():
    adata = simulate_spots(n_samples=12, n_genes=200, n_cells=500, n_pooled=0, n_condition=0, leakage=0.3)
    table = spide.get.results(analyse(adata, SPOTS), test="pooled")
    assert (table["qvalue"] > 0.05).all() and table["type_share"].between(0.05, 1).all()
    markers = table.query("marker_ratio > 3")
    corrected, uncorrected = (markers[name] / markers["se"] for name in ("estimate", "estimate_uncorrected"))
    assert abs(corrected.mean()) < uncorrected.mean() / 2


def test_a_flat_response_is_put_in_its_own_type():
    adata = simulate_spots(n_samples=12, n_pooled=0, n_condition=0, patient_shift=0.1)
    counts, weight = adata.X.toarray(), adata.obsm["proportions"]["type_1"].to_numpy()
    size = counts.sum(1) * weight * (adata.obs["condition"] == "treated").to_numpy()
    counts[:, 0] += np.random.default_rng(0).poisson(3 * size * counts[:, 0].sum() / counts.sum())
    adata.X = counts
    calls = spide.get.results(analyse(adata, SPOTS), test="celltype", fdr=0.05)
    assert calls[["gene", "index_type"]].to_numpy().tolist() == [["gene_0", "type_1"]] and calls["estimate"][0] > 0


def test_weights_as_deconvolution_leaves_them(spots):
    adata, rng = spots.copy(), np.random.default_rng(0)
    abundance = adata.obsm["proportions"].mul(rng.uniform(2, 20, adata.n_obs), axis=0).assign(absent=0.0)
    adata.obsm["proportions"] = abundance.add_prefix("q05cell_abundance_w_sf_").iloc[:, ::-1]
    assert_same_results(analyse(adata[rng.permutation(adata.n_obs), ::-1].copy(), SPOTS), spots, 0.01)


def test_spots_without_weights_are_left_out_and_listed(spots):
    adata = spots.copy()
    adata.obsm["proportions"].iloc[::50] = np.nan
    assert_same_results(analyse(adata, SPOTS), analyse(adata[np.arange(adata.n_obs) % 50 > 0].copy(), SPOTS))
    assert spide.get.excluded(adata).query("kind == 'cells'")["n_cells"].tolist() == [len(adata.obs[::50])]


def test_a_niche_is_the_percentage_around_and_bandwidths_follow_the_pitch(spots):
    adata = spots[spots.obs["patient"] == "P00"].copy()
    adata.obsm["spatial"] = xy = 2 * adata.obsm["spatial"]
    kernel = np.exp(-0.5 * ((xy[:, None] - xy) ** 2).sum(2) / 400**2)
    expected = 100 * kernel @ adata.obsm["proportions"].to_numpy() / kernel.sum(1, keepdims=True)
    np.testing.assert_allclose(spide.get.niches(niches(adata, **SPOTS | {"sigma": None}), sigma=400), expected, 1e-3)
    assert "spide_niche_200" in adata.obsm


def test_from_disk_and_from_spatialdata_and_carried_on(spots, tmp_path, monkeypatch):
    from spatialdata import SpatialData

    spots.write_zarr(tmp_path / "spots.zarr")
    assert_same_results(analyse(ad.experimental.read_lazy(tmp_path / "spots.zarr"), SPOTS), spots)
    assert_same_results(analyse(SpatialData(tables={"spots": spots.copy()}), SPOTS), spots)

    adata, sets = ad.read_zarr(tmp_path / "spots.zarr"), []
    spide.tl.calibrate(adata, n=1, rng=0, progress=False)
    assert 0.5 < spide.get.calibration(adata)["null_lambda"].median() < 1.5
    monkeypatch.setattr("spide_scverse.tl._fit.ROOM_FOR_ERRORS", 0)
    for one in (adata, analyse(adata.copy(), SPOTS)):
        spide.tl.gene_sets(one, net={"some": one.var_names[:20]}, progress=False)
        sets.append(spide.get.results(one, test="gene_sets"))
    pd.testing.assert_frame_equal(*sets, rtol=0.01, atol=1e-3)


def test_chosen_types_and_a_gradient_change_no_estimate(spots):
    adata = spots.copy()
    adata.obs["height"] = adata.obsm["spatial"][:, 1]
    table = spide.get.results(analyse(adata, SPOTS | {"gradients": "height"}, index="type_1"))
    assert set(table["index_type"]) == {"type_1"} and "height" in set(table["niche_type"])
    found = by_triplet(table.query("niche_type != 'height'"))["estimate"]
    np.testing.assert_allclose(found, by_triplet(spide.get.results(spots))["estimate"][found.index], atol=1e-4)


def untidy(adata):
    """A patient with no condition, one with few spots, one who lacks a type, an empty spot and an empty gene."""
    adata = adata[(adata.obs["patient"] != "P01") | (adata.obs.groupby("patient").cumcount() < 5)].copy()
    adata.obs.loc[adata.obs["patient"] == "P09", "condition"] = np.nan
    adata.obsm["proportions"].loc[adata.obs["patient"] == "P02", "type_3"] = 0
    counts = adata.X.toarray()
    counts[7], counts[:, adata.var_names.difference(adata.uns["truth"]["gene"])[0] == adata.var_names] = 0, 0
    adata.X = counts
    return analyse(adata, SPOTS)


def with_columns(adata, **arguments):
    number, (x, y) = adata.obs["patient"].cat.codes, adata.obsm["spatial"].T
    half = pd.Series(x, adata.obs_names).groupby(number).rank(pct=True) > 0.5
    adata.obs = adata.obs.assign(
        days=10.0 + number, died=number % 4 > 0, half=half, stain=np.sin(y), total=adata.X.sum(1)
    )
    return analyse(adata, SPOTS, **arguments)


def few_genes(adata):
    adata = with_columns(adata)[:, adata.uns["truth"]["gene"].astype(str).unique()].copy()
    return analyse(adata, SPOTS, size_key="total")


@pytest.mark.parametrize(
    "analysis",
    [
        untidy,
        few_genes,
        lambda adata: with_columns(adata, within="half", covariates="stain"),
        lambda adata: with_columns(adata, condition="days", event="died"),
        lambda adata: analyse(adata, SPOTS, genes=adata.uns["truth"]["gene"]),
    ],
)
def test_other_studies(analysis):
    adata = analysis(simulate_spots(n_samples=12, n_types=4, n_condition=0))
    rows = planted(adata, "pooled")
    assert (rows["pvalue"] < 0.01).mean() >= 0.75 and (rows["estimate"] * rows["truth"] > 0).all()
    assert len(spide.get.results(adata, fdr=0.05)) <= 1
    gene, index, niche, _ = rows["pvalue"].idxmin()
    assert (
        spide.get.slopes(adata, gene=gene, index=index, niche=niche)["slope"].median()
        * rows["truth"][rows["pvalue"].idxmin()]
        > 0
    )


def with_weights(change):
    return lambda adata: adata.obsm.update(proportions=change(adata.obsm["proportions"])) or niches(adata, **SPOTS)


def with_many_types(adata):
    adata.obsm["proportions"] = pd.DataFrame(np.ones((adata.n_obs, 150)), adata.obs_names).add_prefix("type ")
    adata.obs["piece"] = adata.obs["section"] = adata.obs["patient"].astype(str) + (
        adata.obs.groupby("patient").cumcount() < 90
    ).astype(str)
    fit(niches(adata, **SPOTS), sample_key="piece")


def in_other_pixels(adata):
    adata.obsm["spatial"][adata.obs["patient"] == "P00"] *= 1.5
    niches(adata, **SPOTS)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda adata: niches(adata, cluster_key="slide", sigma=150), "lattice.*proportions_key"),
        (lambda adata: niches(adata, proportions_key="proportions"), "not both"),
        (lambda adata: niches(adata, **SPOTS | {"sigma": 30}), "100 µm apart"),
        (lambda adata: niches(adata, **SPOTS, ligands=["gene_1"]), "Leave `ligands` out"),
        (lambda adata: fit(adata, method="mixed"), "Leave `method`"),
        (lambda adata: spide.tl.composition(adata, sample_key="patient"), "takes no spots"),
        (lambda adata: adata.obsm.update(proportions=adata.obsm["proportions"] ** 2) or fit(adata), "tl.niches` again"),
        (with_weights(pd.DataFrame.to_numpy), "does not name its cell types"),
        (with_weights(lambda weights: np.log(weights + 0.01)), "not their logs"),
        (with_weights(lambda weights: weights.assign(barcode="A")), "'barcode'.*not numbers"),
        (with_many_types, "With spots.*limit is 200,000"),
        (in_other_pixels, "pixels of different scans"),
    ],
)
def test_refusals(spots, step, message):
    with pytest.raises(ValueError, match=message):
        step(spots.copy())
