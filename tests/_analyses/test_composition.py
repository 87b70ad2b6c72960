import numpy as np
import pytest
from helpers import analyse, by_triplet, niches, simulate

import spide_scverse as spide


def composition(adata, **arguments):
    spide.tl.composition(adata, **{"sample_key": "patient", "condition": "condition", "progress": False} | arguments)
    return spide.get.results(adata, test="composition")


@pytest.fixture(scope="module")
def linked():
    """In type_0, gene_0 follows the mean type_1 niche; gene_1 does so in the treated; gene_2 follows `dose`."""
    adata = niches(simulate(n_samples=24, n_cells=300, n_pooled=0, n_condition=0, patient_shift=0.1, mean_count=5))
    own, rng = (adata.obs["cell_type"] == "type_0").to_numpy(), np.random.default_rng(0)
    mean = np.log1p(spide.get.niches(adata)["type_1"][own]).groupby(adata.obs["patient"][own], observed=True).mean()
    adata.obs["dose"] = adata.obs["patient"].map(mean + rng.normal(0, mean.std() / 2, 24)).astype(float)
    level, counts = adata.obs["patient"].map(mean).to_numpy(float), adata.X.toarray()
    for gene, logs in enumerate([level, level * (adata.obs["condition"] == "treated"), adata.obs["dose"]]):
        counts[own, gene] = rng.poisson(np.exp(np.asarray(logs)[own]) * counts[own, 3:].mean(1) / 3)
    adata.X = counts
    return adata


def test_found_by_its_own_test_and_not_as_a_niche_effect(linked):
    adata = linked.copy()
    rows = by_triplet(composition(adata))
    pooled, difference = (
        rows.loc["gene_0", "type_0", "type_1", "pooled"],
        rows.loc["gene_1", "type_0", "type_1", "treated - control"],
    )
    for row in (pooled, difference):
        assert row["qvalue"] < 0.05 and row["estimate"] == pytest.approx(1, abs=0.15)
    assert difference[["slope_reference", "slope_other"]].tolist() == pytest.approx([0, 1], abs=0.15)
    assert (rows.drop(["gene_0", "gene_1", "gene_2"])["pvalue"] < 0.05).mean() < 0.08
    analyse(adata)
    assert all(spide.get.results(adata, test=test, fdr=0.05).empty for test in ("pooled", "condition"))


def test_a_covariate_takes_what_it_explains(linked):
    triplet = "gene_2", "type_0", "type_1", "pooled"
    crude, adjusted = (
        by_triplet(composition(linked.copy(), covariates=names)).loc[triplet] for names in (None, "dose")
    )
    assert crude["estimate"] > 0.7 and abs(adjusted["estimate"]) < 0.2


def test_a_covariate_per_cell_is_refused(adata):
    with pytest.raises(ValueError, match="'area' varies within sections"):
        composition(niches(adata), covariates="area")


def test_it_outlives_a_fit_but_not_its_niches(clean):
    adata = clean.copy()
    before = composition(adata, condition=None, genes=["gene_1", "gene_5"], min_cells=80)
    assert set(before["gene"]) == {"gene_1", "gene_5"} and set(before["contrast"]) == {"pooled"}
    assert "fewer than 80 cells of the type" in set(spide.get.excluded(adata, test="composition")["reason"])
    spide.tl.fit(adata, sample_key="patient", progress=False)
    assert spide.get.results(adata, test="composition").equals(before)
    with pytest.raises(ValueError, match=r"tl\.composition"):
        spide.get.results(niches(adata), test="composition")


@pytest.mark.parametrize("design", ["paired", "continuous", "three_groups"])
def test_other_designs_keep_their_level(design):
    adata = niches(simulate(design=design, n_samples=12, n_cells=250))
    rows = composition(adata, leakage=False, reference="control" if design == "three_groups" else None)
    assert len(rows) > 400 and 0.02 < (rows["pvalue"] < 0.05).mean() < 0.08
