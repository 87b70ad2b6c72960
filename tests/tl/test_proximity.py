from itertools import permutations, product

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import niches, shared_file, simulate
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

import spide_scverse as spide
from spide_scverse._analyses import pair_ratios
from spide_scverse._arrays import permute_within
from spide_scverse._cells.neighbours import Neighbours

PAIR = ["contrast", "index_type", "niche_type"]


def tissue(**arguments):
    return simulate(**{"n_genes": 1, "n_pooled": 0, "n_condition": 0, "n_types": 4} | arguments)[:, :0].copy()


def proximity(adata, niche_arguments=None, **arguments):
    niches(adata, **{"sigma": 15} | (niche_arguments or {}))
    spide.tl.proximity(adata, **{"sample_key": "patient", "condition": "condition", "progress": False} | arguments)
    return spide.get.results(adata, test="proximity").astype(dict.fromkeys(PAIR, str)).set_index(PAIR).sort_index()


def mixed_tissue(**arguments):
    """Eight types in equal shares, at random."""
    adata = tissue(**arguments)
    adata.obs["cell_type"] = np.random.default_rng(0).choice([f"type_{k}" for k in range(8)], adata.n_obs)
    return adata


def attract(adata, chance):
    """Move cells of type_2 beside cells of type_1, each with its chance."""
    rng, xy, types = np.random.default_rng(0), adata.obsm["spatial"], adata.obs["cell_type"].to_numpy()
    moves = (rng.random(adata.n_obs) < np.asarray(chance)) & (types == "type_2")
    for rows in adata.obs.groupby("section").indices.values():
        moved = rows[moves[rows]]
        xy[moved] = xy[rng.choice(rows[types[rows] == "type_1"], len(moved))] + rng.normal(0, 8, (len(moved), 2))
    return adata


def shuffled(adata, *groups):
    donor = permute_within(np.random.default_rng(0), adata.obs.groupby(["section", *groups]).ngroup().to_numpy())
    adata.obsm["spatial"] = adata.obsm["spatial"][donor]
    return adata


def kernel(xy, sigma):
    return squareform(np.exp(-pdist(xy, "sqeuclidean") / (2 * sigma**2)) / 2)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_the_expected_neighbours_are_the_mean_over_every_shuffle(seed, n_first):
    rng = np.random.default_rng(seed)
    xy, weights, stratum = rng.uniform(0, 30, (6, 2)), rng.dirichlet(np.ones(3), 6), 1 * (np.arange(6) >= n_first)
    orders = [[*a, *b] for a, b in product(permutations(range(n_first)), permutations(range(n_first, 6)))]
    sums = [weights[order].T @ kernel(xy, 20) @ weights[order] for order in orders]
    found = Neighbours.of(xy, sparse.csr_array(weights), stratum, 20)
    np.testing.assert_allclose([found.observed, found.expected], [sums[0], np.mean(sums, 0)], atol=1e-12)


@given(st.integers(0, 1000))
def test_thinning_types_leaves_the_standardised_ratios(seed):
    rng = np.random.default_rng(seed)
    ratio, kept, composition = rng.lognormal(size=(4, 4)), rng.uniform(0.3, 3, 4), rng.dirichlet(np.full(4, 5))
    tables = 1e3 * np.array([ratio + ratio.T, (ratio + ratio.T) * np.outer(kept, kept)])
    whole, thinned = tables * pair_ratios._to_composition(tables, 1e3 + 0 * tables, 0 * tables, composition)
    np.testing.assert_allclose(whole, thinned, rtol=1e-3)


def test_the_pooled_test_is_near_a_t_test_of_ratios_from_a_slow_loop():
    adata, ratios = tissue(n_samples=12, n_cells=1000, n_types=3), []
    for rows in adata.obs.groupby("section").indices.values():
        near, types = kernel(adata.obsm["spatial"][rows], 15), adata.obs["cell_type"].to_numpy()[rows]
        ratios.append(
            near[types == "type_0"][:, types == "type_1"].mean() / near[~np.eye(len(rows), dtype=bool)].mean()
        )
    expected = smf.ols("I(ratio - 1) ~ 1", pd.DataFrame({"ratio": ratios})).fit()
    found = proximity(adata, condition=None).loc["pooled", "type_0", "type_1"]
    assert found["estimate"] == pytest.approx(expected.params.item(), abs=0.2 * found["se"])
    assert found[["se", "df"]].tolist() == pytest.approx([expected.bse.item(), 11], rel=0.1)
    assert found["log2fc"] == pytest.approx(np.log2(1 + found["estimate"]))


DESIGNS = {
    "two_groups": ({}, lambda obs: obs["condition"] == "treated"),
    "three_groups": ({"contrasts": "all"}, lambda obs: obs["condition"] == "treated"),
    "continuous": ({"covariates": "slide"}, lambda obs: obs["condition"] / 2),
    "paired": ({}, lambda obs: obs["condition"] == "after"),
    "paired_groups": (
        {"interaction": "group"},
        lambda obs: (obs["condition"] == "after") & (obs["group"] == "treated"),
    ),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_planted_attraction_is_found_in_each_design(design):
    arguments, dose = DESIGNS[design]
    adata = mixed_tissue(design=design, n_samples=21)
    table = proximity(attract(adata, dose(adata.obs)), **arguments)
    for contrast, own in table.drop("pooled").groupby("contrast"):
        found = own.loc[contrast, "type_1", "type_2"]
        assert (found["qvalue"] < 0.05 and found["log2fc"] > 0) == (contrast != "combined - control")
    np.testing.assert_allclose(table["pvalue"], table["pvalue"].swaplevel()[table.index], rtol=1e-6)


def test_attraction_in_all_patients_is_pooled():
    table = proximity(attract(mixed_tissue(n_samples=12), 0.8))
    assert table["stat"].idxmax()[0] == "pooled" and set(table["stat"].idxmax()[1:]) == {"type_1", "type_2"}
    assert table.loc["pooled", "type_1", "type_2"]["qvalue"] < 0.05 < table.loc["treated - control", "qvalue"].min()


def test_attraction_that_goes_with_early_events():
    adata = mixed_tissue(design="continuous", n_samples=16)
    adata.obs["time"], adata.obs["died"] = 3 - adata.obs["condition"], adata.obs["patient"].cat.codes % 4 > 0
    table = proximity(attract(adata, 0.5 * adata.obs["condition"]), condition="time", event="died")
    assert table.loc["hazard of the event", "type_1", "type_2"]["stat"] > 2


def test_abundance_alone_is_not_called(monkeypatch):
    adata = tissue(n_samples=100, n_cells=600)
    thinned = (adata.obs["condition"] == "treated") & (adata.obs["cell_type"] == "type_0")
    adata = adata[~thinned | (np.arange(adata.n_obs) % 4 == 0)].copy()
    assert proximity(adata).loc["treated - control", "qvalue"].min() > 0.05
    with monkeypatch.context() as without_standardising:
        without_standardising.setattr(pair_ratios, "_to_composition", lambda *_: 1)
        assert proximity(adata).loc["treated - control", "qvalue"].min() < 0.05
    assert proximity(shuffled(adata))["qvalue"].min() > 0.05


def test_sharing_a_domain_is_not_called_within_it():
    adata = tissue(n_samples=12, n_cells=800)
    x = pd.Series(adata.obsm["spatial"][:, 0], adata.obs_names)
    adata.obs["domain"] = x > x.groupby(adata.obs["section"]).transform("median")
    adata.obs.loc[adata.obs["domain"] & (np.arange(adata.n_obs) % 10 > 0), "cell_type"] = "type_0"
    shuffled(adata, "domain")
    assert proximity(adata).loc["pooled", "type_1", "type_2"]["stat"] > 3
    assert proximity(adata, within="domain").loc["pooled", "qvalue"].min() > 0.05
    with pytest.warns(UserWarning, match="24 of 24 tests could not be made"):
        assert proximity(adata, within="cell_type").empty


def test_rare_types_that_happen_never_to_meet_are_not_called():
    adata = tissue(n_samples=5, n_cells=1500, n_types=2)
    rank = adata.obs.groupby("section").cumcount()
    adata.obs["cell_type"] = np.select([rank < 20, rank < 40], ["a", "b"], "rest")
    for rows in adata.obs.groupby("section").indices.values():
        near = kernel(adata.obsm["spatial"][rows[:40]], 10)[:20, 20:].max(0) > 1e-3
        adata.obs.loc[adata.obs_names[rows[20:40][near]], "cell_type"] = "rest"
    found = proximity(adata, {"sigma": 10}, condition=None, min_cells=5).loc["pooled", "a", "b"]
    assert found["estimate"] < -0.99 and found["pvalue"] > 1e-4


def test_a_spots_own_weights_make_no_call():
    adata = simulate(spots=True, n_samples=12, n_cells=200, n_types=4)
    spots = {"cluster_key": None, "proportions_key": "proportions", "sigma": 100}
    assert proximity(adata, spots).loc["pooled", "qvalue"].min() < 0.05
    assert proximity(shuffled(adata), spots)["qvalue"].min() > 0.05


def test_what_is_left_out_is_listed(adata):
    adata.obs["cell_type"] = adata.obs["cell_type"].astype(str).mask(np.arange(adata.n_obs) < 7)
    adata.obs.loc[(adata.obs["condition"] == "treated") & (adata.obs["cell_type"] == "type_2"), "cell_type"] = "NK/T"
    table = proximity(adata, index="type_0", niche=["type_1", "NK/T"])
    assert table.loc["treated - control"].index.tolist() == [("type_0", "type_1")]
    cells, pair = spide.get.excluded(adata, test="proximity").to_dict("records")
    assert cells["n_cells"] == 7 and pair["niche_type"] == "NK/T" and "an arm has fewer" in pair["reason"]


def test_merged_types_and_the_order_of_cells(adata):
    merged = proximity(adata, {"merge": {"both": ["type_1", "type_2"]}}).loc["pooled", "type_0", "both"]
    adata = adata[::-1].copy()
    adata.obs["cell_type"] = np.where(adata.obs["cell_type"] == "type_0", "type_0", "both")
    assert proximity(adata).loc["pooled", "type_0", "both"]["estimate"] == pytest.approx(merged["estimate"], abs=0.005)


@pytest.mark.parametrize(("write", "read"), [("write_h5ad", ad.read_h5ad), ("write_zarr", ad.read_zarr)])
def test_it_survives_saving_and_goes_with_its_niches(write, read, tmp_path):
    proximity(adata := tissue())
    getattr(adata, write)(tmp_path / "saved")
    saved = read(tmp_path / "saved")
    for get in (spide.get.results, spide.get.excluded):
        pd.testing.assert_frame_equal(get(saved), get(adata, test="proximity"), check_categorical=False)
    with pytest.raises(ValueError, match="made for other cells"):
        spide.tl.proximity(saved[:-5].copy(), sample_key="patient")
    with pytest.raises(ValueError, match=r"no result of `tl.proximity`"):
        spide.get.results(niches(saved), test="proximity")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariates": "area"}, "varies within sections"),
        ({"index": "type_0", "niche": "type_0"}, "no pair to test"),
        ({"niche": "typ_1"}, "type_1"),
        ({"sample_key": "subtype"}, "holds 2 patients"),
    ],
)
def test_refusals(adata, arguments, message):
    with pytest.raises(ValueError, match=message):
        proximity(adata, **arguments)
    assert "proximity" not in adata.uns["spide"]


def test_immune_cells_are_nearer_the_tumour_in_mixed_breast_cancers():
    adata = ad.read_h5ad(shared_file("data/mibi_breast_20patients.h5ad"))
    own = adata.obs["cell_type"].astype(str)
    adata.obs["cell_type"] = own.where(own.isin(["Tumor", "Endothelial", "Mesenchyme", "Unidentified"]), "Immune")
    found = proximity(adata, sample_key="sample_id").loc["mixed - compartmentalised", "Tumor", "Immune"]
    assert found["estimate"] > 0 and found["qvalue"] < 0.05
