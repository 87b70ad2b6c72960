import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import analyse, fit, niches, simulate
from hypothesis import given
from hypothesis import strategies as st

import spide_scverse as spide
from spide_scverse._analyses.patient_slopes import _own_slopes
from spide_scverse._fit.methods.estimator import PatientEvidence
from spide_scverse.get._slopes import by_patient

SPOTS = {"cluster_key": None, "proportions_key": "proportions", "sigma": 150}
OTHERS = {"sigma": [15, 30, 50], "gradients": ["area"], "ligands": {"gene_3": "type_0", "gene_4": "type_1"}}
# The arguments of the simulator, the niches and the fit.
ANALYSES = {
    "ligands and gradients": ({"leakage": 0.1}, OTHERS, {}),
    "paired groups": ({"design": "paired_groups", "n_cells": 300}, {}, {"interaction": "group"}),
    "all pairs": ({"design": "three_groups", "n_samples": 9}, {}, {"contrasts": "all"}),
    "no condition": ({}, {}, {"condition": None, "method": "two_stage"}),
    "mixed": ({"design": "continuous"}, {}, {"method": "mixed", "random": "slope", "covariates": ["area"]}),
    "intensities": ({"measure": "intensity", "mean_count": 10}, {}, {"measure": "intensity"}),
    "spots": ({"spots": True, "n_cells": 300, "mean_count": 5, "leakage": 0.1}, SPOTS, {}),
}


def named(row):
    return {"gene": row.gene, "index": row.index_type, "niche": row.niche_type}


@given(st.integers(0, 1000))
def test_own_slopes_match_generalised_least_squares(seed):
    rng = np.random.default_rng(seed)
    x, y, between = rng.normal(size=(5, 20, 3)), rng.normal(size=(5, 20, 1)), rng.gamma(1, 0.2, 3)
    information, weighted = torch.tensor(x.mT @ x)[None], torch.tensor(x.mT @ y)[None, ..., 0]
    found = _own_slopes(PatientEvidence(information, weighted, 0 * weighted, None, None, [], torch.tensor(between)))

    inverse = np.linalg.inv(np.eye(20) + x * between @ x.mT)
    mean = np.linalg.solve((x.mT @ inverse @ x).sum(0), (x.mT @ inverse @ y).sum(0))[:, 0]
    for unit, niche in np.ndindex(5, 3):
        own, others = x[unit, :, niche], np.delete(x[unit], niche, 1)
        weighed = np.linalg.solve(np.eye(20) + others * np.delete(between, niche) @ others.T, own)
        slope = weighed @ (y[unit, :, 0] - others @ np.delete(mean, niche)) / (weighed @ own)
        assert [one[0, unit, niche] for one in found] == pytest.approx([slope, (weighed @ own) ** -0.5], abs=1e-7)


@pytest.mark.parametrize("name", ANALYSES)
def test_the_matrix_agrees_with_each_triplet_and_with_the_test(name):
    simulated, niche_arguments, arguments = ANALYSES[name]
    adata = analyse(simulate(**simulated), niche_arguments, **arguments)
    matrix = spide.get.patient_slopes(adata, test="pooled", fdr=None)
    assert matrix.n_vars == len(spide.get.results(adata, test="pooled")) and matrix.obs_names.is_unique
    for row in matrix.var.drop_duplicates("niche_type").itertuples():
        alone, own = spide.get.slopes(adata, **named(row), contrast="pooled"), matrix[:, row.Index]
        assert alone["sample"].tolist() == matrix.obs["patient"].tolist()
        np.testing.assert_allclose((own.X[:, 0] - alone["slope"]) / alone["se"], 0, atol=0.01)
        np.testing.assert_allclose(own.layers["se"][:, 0], alone["se"], rtol=0.01)
    weights = np.nan_to_num(matrix.layers["se"] ** -2)
    means = np.nansum(matrix.X * weights, 0) / weights.sum(0)
    assert np.median(abs(means - matrix.var["estimate"]) / matrix.var["se"]) < 0.25


def test_all_pairs_give_the_slopes_that_a_reference_gives():
    adata = niches(simulate(design="three_groups", n_samples=9))
    triplets = [(f"gene_{number}", "type_0", "type_1") for number in range(5)]
    one, every = (
        spide.get.patient_slopes(fit(adata, **arguments), triplets=triplets)
        for arguments in ({"reference": "control"}, {"contrasts": "all"})
    )
    assert abs(one.X - every.X).max() < 0.1 * np.median(one.layers["se"])


def test_spots_show_a_planted_slope_in_each_patient_and_in_the_bins():
    adata = analyse(simulate(spots=True, n_cells=500, mean_count=5, n_genes=200, effect=0.3, n_condition=0), SPOTS)
    truth = adata.uns["truth"][["gene", "index_type", "niche_type"]].merge(spide.get.results(adata, test="pooled"))
    matrix = spide.get.patient_slopes(adata, triplets=truth)
    assert np.median(matrix.X / truth["estimate"].to_numpy()) == pytest.approx(1, abs=0.25)
    for row in truth.itertuples():
        found = by_patient(adata, "spide", *named(row).values(), None, None, None)
        x, y = found.binned().T
        assert (x * y).sum() / (x * x).sum() == pytest.approx(found.slopes()["slope"].mean(), rel=0.25)


def test_patients_keep_their_annotations_and_their_gaps(adata, tmp_path):
    adata.obs["stage"] = adata.obs["age"].round().astype("Int64").where(adata.obs["patient"] != "P02")
    adata.obs["rare"] = np.arange(adata.n_obs) == 1
    adata = analyse(adata[(adata.obs["patient"] != "P01") | (adata.obs["cell_type"] != "type_0")].copy())
    triplets = [("gene_1", "type_0", "type_1"), ("gene_1", "type_1", "type_2"), ("gene_1", "type_0", "type_1")]
    spide.get.patient_slopes(adata, triplets=triplets).write_h5ad(tmp_path / "slopes.h5ad")
    matrix = ad.read_h5ad(tmp_path / "slopes.h5ad")
    assert matrix.var_names.tolist() == ["gene_1 in type_0 near type_1", "gene_1 in type_1 near type_2"]
    assert np.argwhere(np.isnan(matrix.X)).tolist() == [[1, 0]]
    assert set(matrix.obs) == {"sample", "patient", "section", "condition", "age", "slide", "stage"}
    expected = adata.obs.groupby("patient")[["age", "stage"]].first()
    pd.testing.assert_frame_equal(matrix.obs[["age", "stage"]].reset_index(drop=True), expected.reset_index(drop=True))


def test_the_calls_are_the_default_and_there_may_be_none(clean):
    assert spide.get.patient_slopes(clean).var["gene"].tolist() == spide.get.results(clean, fdr=0.05)["gene"].tolist()
    assert spide.get.patient_slopes(clean, fdr=0).shape == spide.get.patient_slopes(clean, triplets=[]).shape == (8, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fdr": 5}, "share between"),
        ({"test": "celltype"}, "`test`"),
        ({"test": "pooled", "contrast": "treated - control"}, "`contrast`"),
        ({"sigma": 31}, "bandwidths"),
        ({"triplets": ["gene_1", "type_0", "type_1"]}, "list of"),
        ({"triplets": pd.DataFrame({"gene": ["gene_1"]})}, "lacks 'index_type'"),
        ({"triplets": [("Gene_1", "type_0", "type_1")]}, "Did you mean 'gene_1'"),
    ],
)
def test_refusals(clean, arguments, message):
    with pytest.raises(ValueError, match=message):
        spide.get.patient_slopes(clean, **arguments)
