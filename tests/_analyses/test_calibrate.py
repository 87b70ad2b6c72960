import anndata as ad
import numpy as np
import pytest
from helpers import analyse, by_triplet, planted, simulate

import spide_scverse as spide
from spide_scverse._cells.shuffles import shift_on_torus
from spide_scverse._stats.combining import empirical_fdp


def calibrate(adata, **arguments):
    spide.tl.calibrate(adata, **{"n": 4, "rng": 0, "progress": False} | arguments)
    return adata


@pytest.fixture(scope="module")
def widespread():
    return analyse(simulate(n_samples=12, n_genes=100, n_pooled=250, n_condition=30, effect=0.3, one_sided=0))


@pytest.mark.parametrize("null", ["block", "free"])
def test_a_shuffle_tells_widespread_signal_from_a_broken_test(widespread, null):
    adata = calibrate(widespread.copy(), null=null)
    table = spide.get.lambda_by_celltype(adata, test="pooled")
    assert (table["lambda"] > 2).all() and table["null_lambda"].between(0.75, 1.25).all()
    assert (table["null_low"] < table["null_lambda"]).all() and (table["null_lambda"] < table["null_high"]).all()
    groups = spide.get.calibration(adata, test="pooled")
    assert groups.groupby("by", observed=True)["n_tests"].sum().tolist() == [table["n_tests"].sum()] * 2
    results = by_triplet(spide.get.results(adata, test="pooled"))
    true = results.index.isin(planted(adata, "pooled").index)[results["empirical_fdp"] <= 0.05]
    assert len(true) > 150 and true.mean() > 0.9


def test_the_label_null_checks_the_condition_test_alone(widespread, tmp_path):
    calibrate(widespread.copy(), null="labels", n=20).write_h5ad(tmp_path / "calibrated.h5ad")
    adata = ad.read_h5ad(tmp_path / "calibrated.h5ad")
    table = spide.get.calibration(adata)
    assert set(table["n_runs"]) == {20} and table["runs_with_calls"].max() <= 4
    assert table.query("by == 'index_type'")["null_lambda"].between(0.8, 1.25).all()
    assert "labels null" in repr(spide.get.summary(adata))
    assert "empirical_fdp" not in spide.get.results(adata, test="pooled")
    with pytest.raises(ValueError, match="has no null"):
        spide.get.calibration(adata, test="pooled")
    spide.tl.test(adata)
    assert "empirical_fdp" not in spide.get.results(adata)


@pytest.mark.parametrize(
    ("simulated", "strata", "n_other"),
    [
        ({"n_samples": 6}, None, 9),
        ({"n_samples": 5}, None, 9),
        ({"n_samples": 8}, "half", 17),
        ({"n_samples": 4, "design": "paired"}, None, 7),
        ({"n_samples": 5, "design": "continuous"}, "half", 11),
    ],
)
def test_few_labellings_are_all_run(simulated, strata, n_other):
    adata = simulate(n_genes=20, **simulated)
    adata.obs["half"] = adata.obs["patient"].cat.codes % 2
    with pytest.warns(UserWarning, match=f"only {n_other} other labellings"):
        calibrate(analyse(adata), null="labels", n=50, strata=strata)
    assert f"of {n_other} runs" in repr(spide.get.summary(adata))


def test_a_seed_fixes_the_null_and_the_results_stay(clean):
    first, second = (calibrate(clean.copy(), n=2) for _ in range(2))
    assert spide.get.calibration(first).equals(spide.get.calibration(second))
    assert spide.get.results(first).drop(columns="empirical_fdp").equals(spide.get.results(clean))


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ({"null": "label"}, "Did you mean 'labels'"),
        ({"strata": "slide"}, "is for null='labels'"),
        ({"null": "labels", "strata": "subtype"}, "varies within a patient"),
        ({"null": "labels", "strata": "condition"}, "the same within each level"),
    ],
)
def test_refusals(clean, arguments, word):
    with pytest.raises(ValueError, match=word):
        calibrate(clean.copy(), **arguments)


def test_the_block_null_keeps_neighbours_together_and_in_their_section():
    rng = np.random.default_rng(0)
    xy, section = rng.uniform(0, 500, (4000, 2)), np.arange(4000) % 2
    donor = shift_on_torus(rng, xy, section)
    assert (section[donor] == section).all()
    for own in (0, 1):
        turns = np.exp(2j * np.pi * (xy[donor] - xy)[section == own] / 500)
        assert (abs(turns.mean(0)) > 0.98).all()
    assert (donor != np.arange(4000)).mean() > 0.9


def test_empirical_fdp_matches_a_slow_loop():
    rng = np.random.default_rng(0)
    pvalues, null = rng.random(50) ** 4, rng.random(500)
    at = {p: (1 + (null <= p).sum()) / 501 * 50 / (pvalues <= p).sum() for p in pvalues}
    np.testing.assert_allclose(empirical_fdp(pvalues, null), [min(at[t] for t in at if t >= p) for p in pvalues])
