"""Proteins' intensities and expected counts, with measure="intensity"."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from helpers import (
    analyse,
    assert_recovered,
    assert_same_results,
    by_triplet,
    fit,
    niches,
    planted,
    shared_file,
    simulate,
)
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy.special import gammaln
from test_docs import run_notebook

import spide_scverse as spide
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._data.checks.raw_counts import checked_intensities

INTENSITY = {"measure": "intensity"}
QUIET = INTENSITY | {"progress": False}


def proteins(**arguments):
    adata = simulate(**INTENSITY | {"mean_count": 10} | arguments)
    adata.X = adata.X.toarray()
    return adata


def rescaled(adata):
    factors, adata = 10 ** np.random.default_rng(0).uniform(-6, 6, adata.n_vars), adata.copy()
    adata.X = adata.X * factors
    return adata, pd.Series(factors, adata.var_names)


def false_calls(adata, test):
    return len(by_triplet(spide.get.results(adata, test=test, fdr=0.05)).index.difference(planted(adata, test).index))


@pytest.fixture(scope="module")
def clean():
    return analyse(proteins(leakage=0.1, slope_variation=0.03), **INTENSITY)


@pytest.mark.parametrize(
    ("design", "arguments"),
    [
        ("two_groups", {"covariates": ["age", "area"], "within": "subtype"}),
        ("three_groups", {"reference": "control", "contrasts": "all"}),
        ("continuous", {}),
        ("paired", {}),
        ("paired_groups", {"interaction": "group"}),
    ],
)
def test_planted_effects_are_found_under_each_design(design, arguments):
    adata = proteins(design=design, n_samples=18 if design == "three_groups" else 12, n_cells=400, slope_variation=0.03)
    analyse(adata, **INTENSITY, **arguments)
    assert_recovered(adata, recall=0.75, bias=0.15, errors=4)
    assert false_calls(adata, "pooled") <= 2


def test_survival():
    adata = proteins(n_samples=20, n_cells=300)
    patient, treated = adata.obs["patient"].cat.codes, adata.obs["condition"] == "treated"
    adata.obs["time"], adata.obs["died"] = 100.0 + patient - 50 * treated, patient != 3
    rows = by_triplet(spide.get.results(analyse(adata, condition="time", event="died", **INTENSITY))).droplevel(3)
    truth = by_triplet(adata.uns["truth"].query("test == 'condition'"))["estimate"].droplevel(3)
    assert (rows["stat"][truth.index] * np.sign(truth) > 2).all()


def test_markers_that_rise_together_do_not_make_the_others_fall():
    rising = pd.DataFrame({"gene": [f"gene_{n}" for n in range(10)], "index_type": "type_0", "niche_type": "type_1"})
    adata = analyse(proteins(triplets=rising, effect=0.4, n_cells=1000), **INTENSITY)
    assert_recovered(adata, "pooled")
    others = spide.get.results(adata, test="pooled").query("index_type == 'type_0' and niche_type == 'type_1'")
    assert abs(others.loc[~others["gene"].isin(rising["gene"]), "estimate_per_sd"].mean()) < 0.03


def test_spillover_is_corrected():
    adata = proteins(leakage=0.3, n_pooled=0, n_condition=0, n_cells=1000, markers=3)
    assert false_calls(analyse(adata, leakage=False, **INTENSITY), "pooled") > 10
    assert false_calls(analyse(adata, **INTENSITY), "pooled") == 0


def test_a_channels_unit_changes_only_its_mean(clean):
    adata, factors = rescaled(clean)
    assert_same_results(analyse(adata, **INTENSITY), clean, 1e-4)
    found, before = (by_triplet(spide.get.results(of))["mean_count"] for of in (adata, clean))
    np.testing.assert_allclose(found, before * factors[found.index.get_level_values("gene")].to_numpy(), 1e-4)
    means = clean.to_df().groupby(clean.obs["cell_type"]).mean()
    np.testing.assert_allclose(before, [means.loc[index, gene] for gene, index, *_ in before.index], 1e-4)


@pytest.mark.parametrize("method", ["two_stage", "mixed"])
def test_nor_does_it_matter_to_the_other_methods(clean, method):
    before, after = (analyse(adata, method=method, **INTENSITY) for adata in (clean.copy(), rescaled(clean)[0]))
    assert_same_results(after, before)


def test_composition(clean):
    tables = []
    for adata in (clean.copy(), rescaled(clean)[0]):
        spide.tl.composition(adata, sample_key="patient", condition="condition", **QUIET)
        tables.append(by_triplet(spide.get.results(adata, test="composition")))
    np.testing.assert_allclose(tables[0]["stat"], tables[1]["stat"], atol=1e-3)
    assert len(tables[0]) > 100 and (tables[0]["qvalue"] < 0.05).sum() == 0


@pytest.mark.parametrize("method", ["score", "wald", "glmm"])
def test_regions(method):
    adata = spide.datasets.simulate(
        design="regions", n_cells=400, n_genes=30, n_condition=3, effect=1, mean_count=10, rng=0
    )
    adata.X = adata.X.toarray() * np.random.default_rng(0).lognormal(0, 0.1, adata.shape)
    genes, tables = adata.uns["truth"]["gene"].tolist(), []
    for one in (adata, rescaled(adata)[0]):
        spide.tl.regions(one, groupby="region", library_key=None, method=method, genes=genes, **QUIET)
        tables.append(spide.get.results(one, test="regions").set_index("gene").loc[genes])
        np.testing.assert_allclose(tables[-1]["mean_count"], one[:, genes].X.mean(0), 1e-4)
    np.testing.assert_allclose(tables[0]["stat"], tables[1]["stat"], 1e-3)
    np.testing.assert_allclose(tables[0]["estimate"], adata.uns["truth"]["estimate"], atol=0.3)


def test_a_saved_fit_is_taken_up_in_any_order(clean, tmp_path):
    rng, triplet = np.random.default_rng(0), {"gene": "gene_1", "index": "type_0", "niche": "type_1"}
    clean[rng.permutation(clean.n_obs), rng.permutation(clean.n_vars)].copy().write_h5ad(tmp_path / "cohort.h5ad")
    loaded = ad.read_h5ad(tmp_path / "cohort.h5ad")
    pd.testing.assert_frame_equal(spide.get.slopes(loaded, **triplet), spide.get.slopes(clean, **triplet), atol=1e-4)
    assert_same_results(analyse(loaded, **INTENSITY), clean)
    spide.tl.calibrate(loaded, n=1, rng=0, progress=False)


@pytest.mark.parametrize("form", ["backed", "dask", "spatialdata"])
def test_other_containers(clean, form, tmp_path):
    data = clean.copy()
    if form == "backed":
        data.write_h5ad(tmp_path / "cohort.h5ad")
        data = ad.read_h5ad(tmp_path / "cohort.h5ad", backed="r")
    elif form == "dask":
        data.X = da.from_array(data.X, (-1, 15))
    else:
        data = sd.SpatialData(tables={"table": sd.models.TableModel.parse(data)})
    assert_same_results(analyse(data, **INTENSITY), clean)


def test_a_few_channels_need_a_depth(clean):
    adata = niches(clean[:, :10].copy())
    with pytest.raises(ValueError, match="a column of ones"):
        fit(adata, **INTENSITY)
    adata.obs["ones"] = 1.0
    assert len(spide.get.results(analyse(adata, size_key="ones", **INTENSITY))) > 30


def test_expected_counts_are_sent_here_and_work():
    adata, rng = simulate(n_genes=120), np.random.default_rng(0)
    adata.X = rng.gamma(8 * adata.X.toarray(), 0.1) + rng.gamma(0.3, 0.1, adata.shape)
    with pytest.raises(ValueError, match=r"proseg or SoupX, pass measure='intensity'"):
        fit(niches(adata))
    assert_recovered(analyse(adata, **INTENSITY), bias=0.15)


def with_nan(values):
    return np.where(values == values.max(), np.nan, values)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: np.arcsinh(20 * x / x.mean(0)), "look logged.*np.sinh"),
        (lambda x: np.log1p(100 * x / x.mean(0)), "look logged.*np.expm1"),
        (lambda x: (x - x.mean(0)) / x.std(0), "negative values.*original files"),
        (lambda x: x / x.sum(1, keepdims=True), "same total"),
        (with_nan, "NaN.*fill_value=0"),
    ],
)
def test_transformed_values_are_refused_with_the_way_back(clean, change, words):
    adata = clean.copy()
    adata.X = change(adata.X)
    with pytest.raises(ValueError, match=words):
        fit(adata, **INTENSITY)
    adata.layers["linear"] = clean.X
    with pytest.raises(ValueError, match="Pass layer='linear'"):
        fit(adata, **INTENSITY)
    assert spide.get.results(adata).equals(spide.get.results(clean))


def test_scanpys_note_of_a_logarithm_is_believed(clean):
    adata = clean.copy()
    adata.X, adata.uns["log1p"] = np.log1p(adata.X / adata.X.max(0)), {"base": None}
    with pytest.raises(ValueError, match=r"uns\['log1p'\]"):
        fit(adata, **INTENSITY)


def test_ligands_are_refused(clean):
    with pytest.raises(ValueError, match="Ligands cannot be taken from proteins"):
        niches(clean.copy(), ligands={"gene_0": "type_0"})


@given(st.floats(-8, 8), st.floats(0.02, 0.2))
def test_the_unit_of_rescaled_sparse_counts_is_about_one_count(log_scale, mean):
    counts = np.random.default_rng(0).poisson(mean, (2000, 2)) * 10**log_scale
    adata = ad.AnnData(np.column_stack([counts, np.zeros(2000), np.full(2000, 30.0)]))
    unit = checked_intensities(adata, None, 1).unit
    assert (unit > 0).all() and (abs(np.log(unit[:2] / 10**log_scale)) < np.log(1.3)).all()


@given(st.integers(0, 100), st.sampled_from([0.3, 5, 3000]))
def test_a_fraction_counts_towards_the_whole_numbers_beside_it(seed, scale):
    rng = np.random.default_rng(seed)
    values = (rng.gamma(1, scale, (50, 3)) * (rng.random((50, 3)) < 0.7)).astype(np.float32)
    histogram, whole = Histogram.of(values), np.arange(int(values.max()) + 2)
    expected = np.interp(values, whole, gammaln(whole + 1)).sum(0)
    np.testing.assert_allclose(histogram.total(gammaln(histogram.count + 1)), expected, atol=1e-9)


def test_the_notebook(clean, tmp_path):
    clean.write_h5ad(tmp_path / "cohort.h5ad")
    names = run_notebook("proteins", PATH=tmp_path / "cohort.h5ad", PATIENT="patient", NULL_RUNS=2)
    assert len(names["calls"]) > 3
    pyplot.close("all")


@pytest.mark.parametrize("leakage", [False, True])
def test_markers_are_called_in_other_lineages_of_real_tissue_only_without_the_correction(leakage):
    adata = ad.read_h5ad(shared_file("data/mibi_breast_20patients.h5ad"))
    analyse(adata, sample_key="sample_id", leakage=leakage, **INTENSITY)
    calls = spide.get.results(adata, test="pooled", fdr=0.05)
    in_lymphocytes = calls["index_type"].isin(["B", "CD3_T", "CD4_T", "CD8_T", "NK", "Treg"])
    assert (in_lymphocytes & calls["gene"].str.contains("Keratin")).any() != leakage
    assert calls.query("index_type == 'Tumor' and gene in ['CD3', 'CD20']").empty or not leakage
