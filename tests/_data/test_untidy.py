"""Holes and oddities in the data: the rest finishes, and what was left out is listed."""

import numpy as np
import pandas as pd
import pytest
from helpers import analyse, assert_recovered, assert_same_results, by_triplet, niches, simulate
from scipy import sparse

import spide_scverse as spide


def excluded(adata, query):
    return spide.get.excluded(adata).query(query)


def edit_counts(adata, where, value):
    dense = adata.X.toarray()
    dense[where] = value
    adata.X = sparse.csr_matrix(dense)


def without(adata, query):
    return adata[~adata.obs.eval(query)].copy()


def test_a_type_absent_from_a_section(adata):
    adata = analyse(without(adata, "cell_type == 'type_2' and patient == 'P00'"))
    results = spide.get.results(adata)
    involved = (results["index_type"] == "type_2") | (results["niche_type"] == "type_2")
    assert set(results["n_reference"][involved]) == {3} and set(results["n_reference"][~involved]) == {4}
    assert excluded(adata, "kind == 'patient'")[["name", "index_type"]].to_numpy().tolist() == [["P00", "type_2"]]
    assert (
        spide.get.slopes(adata, gene="gene_1", index="type_0", niche="type_2")["slope"].isna().tolist()
        == [True] + [False] * 7
    )


def test_a_type_absent_from_an_arm(adata):
    adata = analyse(without(adata, "cell_type == 'type_2' and condition == 'treated'"))
    condition, pooled = (spide.get.results(adata, test=test) for test in ("condition", "pooled"))
    assert set(condition["index_type"]) == set(condition["niche_type"]) == {"type_0", "type_1"}
    assert set(pooled.query("niche_type == 'type_2'")["n_samples"]) == {4}
    assert set(excluded(adata, "niche_type == 'type_2' and contrast != 'pooled'")["reason"]) == {
        "an arm has fewer than two patients with both types"
    }
    assert spide.get.summary(adata).loc[("treated - control", "type_2"), ["imbalanced", "n_other"]].tolist() == [
        True,
        0,
    ]


def test_a_type_absent_from_one_half_of_a_pair():
    adata = without(simulate(design="paired"), "cell_type == 'type_2' and section == 'P00-2'")
    assert_recovered(analyse(adata))
    assert set(spide.get.results(adata).query("index_type == 'type_2'")["n_other"]) == {7}


def test_a_type_with_one_cell_drops_out_alone(adata):
    adata.obs["cell_type"] = ["lone", *adata.obs["cell_type"][1:]]
    assert_recovered(analyse(adata))
    assert "min_samples" in excluded(adata, "kind == 'index type' and name == 'lone'")["reason"].item()
    assert "lone" not in set(spide.get.results(adata, test="pooled")["niche_type"])


def test_a_type_with_no_counts_drops_out_alone(adata):
    edit_counts(adata, adata.obs["cell_type"] == "type_2", 0)
    assert set(spide.get.results(analyse(adata))["index_type"]) == {"type_0", "type_1"}
    assert excluded(adata, "kind == 'index type'")["name"].tolist() == ["type_2"]


def test_cells_with_no_counts(adata):
    edit_counts(adata, slice(None, None, 50), 0)
    assert_recovered(analyse(adata), recall=0.75)
    assert excluded(adata, "reason == 'no counts'")["n_cells"].item() == len(range(0, adata.n_obs, 50))


def test_an_all_zero_gene(adata):
    rest = adata[:, 1:].copy()
    edit_counts(adata, (slice(None), 0), 0)
    assert_same_results(analyse(adata), analyse(rest))
    assert excluded(adata, "name == 'gene_0'")["reason"].tolist() == ["detected in too few cells"] * 3


@pytest.mark.parametrize("leakage", [True, False])
def test_a_gene_with_no_counts_in_one_arm(adata, leakage):
    edit_counts(adata, (adata.obs["condition"] == "treated", 0), 0)
    analyse(adata, leakage=leakage)
    assert "gene_0" not in set(spide.get.results(adata)["gene"])
    assert len(excluded(adata, "name == 'gene_0' and kind == 'triplet' and contrast == 'treated - control'")) == 6
    assert "gene_0" in set(spide.get.results(adata, test="pooled")["gene"])


def test_one_count_of_a_million(adata, clean):
    edit_counts(adata, (100, 0), 10**6)
    found, expected = (by_triplet(spide.get.results(of)) for of in (analyse(adata), clean))
    assert abs(found["stat"] - expected["stat"]).drop("gene_0").quantile(0.9) < 0.3
    assert set(found.query("qvalue < 0.01").index) <= set(expected.query("qvalue < 0.05").index)
    assert_recovered(adata)


def test_cells_that_share_a_coordinate(adata):
    for rows in adata.obs.groupby("section", observed=True).indices.values():
        adata.obsm["spatial"][rows[:12]] = adata.obsm["spatial"][rows[0]]
    assert_same_results(analyse(adata[::-1].copy()), analyse(adata))
    assert_recovered(adata)


def test_genes_that_do_not_converge_are_listed(adata):
    analyse(adata, max_iter=3)
    failed = excluded(adata, "reason == 'the fit did not converge'")
    tested = spide.get.results(adata, test="pooled")[["gene", "index_type"]].drop_duplicates()
    assert len(failed) > 0 and len(tested) > 0
    assert tested.merge(failed, left_on=["gene", "index_type"], right_on=["name", "index_type"]).empty


@pytest.mark.parametrize("column", ["cell_type", "section"])
def test_cells_with_no_type_or_section(adata, column):
    unlabelled = np.arange(adata.n_obs) % 20 == 0
    rest = adata[~unlabelled].copy()
    adata.obs.loc[unlabelled, column] = np.nan
    assert_same_results(analyse(adata), analyse(rest))
    assert excluded(adata, "kind == 'cells'")[["n_cells", "reason"]].to_numpy().tolist() == [
        [unlabelled.sum(), f"no value in obs[{column!r}]"]
    ]
    assert (spide.get.niches(adata).isna().all(axis=1) == unlabelled).all()


@pytest.mark.parametrize("missing", [np.nan, None, "", "nan"])
def test_a_patient_with_no_condition(adata, missing):
    rest = without(adata, "patient == 'P07'")
    adata.obs["condition"] = pd.Series(
        np.where(adata.obs["patient"] == "P07", missing, adata.obs["condition"].astype(object)), adata.obs_names
    )
    assert_same_results(analyse(adata), analyse(rest))
    assert excluded(adata, "kind == 'patient'")[["name", "reason"]].to_numpy().tolist() == [
        ["P07", "no value in obs['condition']"]
    ]
    assert "patients 'P07'" in repr(spide.get.summary(adata))


def test_a_patient_with_no_covariate(adata):
    rest = without(adata, "patient == 'P00'")
    adata.obs.loc[adata.obs["patient"] == "P00", "age"] = np.nan
    assert_same_results(analyse(adata, covariates="age"), analyse(rest, covariates="age"))
    assert excluded(adata, "kind == 'patient'")["name"].tolist() == ["P00"]


def test_sections_that_touch_are_named(adata):
    x = pd.Series(adata.obsm["spatial"][:, 0], adata.obs_names)
    right = (x > x[adata.obs["patient"] == "P00"].median()) & (adata.obs["patient"] == "P00")
    adata.obs["section"] = np.where(right, "right", adata.obs["section"])
    with pytest.warns(UserWarning, match="touch: 'P00-1', 'right'\\."):
        analyse(adata)
    assert "touch" in repr(spide.get.summary(adata))


@pytest.mark.filterwarnings("error")
def test_sections_with_their_own_origins_do_not_touch(adata, clean):
    xy = pd.DataFrame(adata.obsm["spatial"], adata.obs_names)
    adata.obsm["spatial"] = (xy - xy.groupby(adata.obs["section"], observed=True).transform("min")).to_numpy()
    np.testing.assert_allclose(spide.get.niches(niches(adata)), spide.get.niches(clean), rtol=1e-5)


def test_a_table_that_is_mostly_lost_says_why(adata):
    adata.obs["condition"] = np.where(adata.obs["patient"].cat.codes < 2, "a", "b")
    with pytest.warns(UserWarning) as caught:
        analyse(adata)
    message = "Only 0 of 120 rows of the celltype test were tested for 'b - a', with 6 patients against 2"
    assert any(message in str(warning.message) for warning in caught) and message in repr(spide.get.summary(adata))
    with pytest.warns(UserWarning, match="Only 0 of 240 triplets.*min_samples=9"):
        spide.tl.test(adata, min_samples=9)
