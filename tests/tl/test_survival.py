import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import TRIPLET, analyse, assert_same_results, fit, simulate
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.duration.hazard_regression import PHReg

import spide_scverse as spide
from spide_scverse._stats.cox import martingale_residuals

SURVIVAL = {"condition": "days", "event": "died", "covariates": "age", "index": "type_0"}


@pytest.fixture(scope="module")
def fitted():
    """The hazard rises with the amount that the planted slopes follow."""
    triplets = pd.DataFrame({"gene": ["gene_1", "gene_2", "gene_3"], "index_type": "type_0", "niche_type": "type_1"})
    adata = simulate(design="continuous", n_samples=30, n_cells=400, triplets=triplets, slope_variation=0.1)
    rng, patient = np.random.default_rng(0), adata.obs["patient"].cat.codes.to_numpy()
    death, censoring = 300 * rng.exponential(np.exp(-3 * np.linspace(-1, 1, 30))), rng.uniform(0, 2000, 30)
    adata.obs["age"] = rng.normal(60, 8, 30)[patient]
    adata.obs["days"] = np.minimum(death, censoring).astype(int)[patient]
    adata.obs["died"] = (death < censoring)[patient]
    return analyse(adata, **SURVIVAL)


@given(st.integers(0, 1000), st.integers(1, 3))
def test_the_residuals_are_those_of_statsmodels_cox_model(seed, n_columns):
    rng = np.random.default_rng(seed)
    columns, event = rng.normal(size=(40, n_columns)), rng.random(40) < 0.6
    time = np.ceil(5 * rng.exponential(np.exp(-0.5 * columns[:, 0])))
    hazard = np.exp(columns @ PHReg(time, columns, event, ties="breslow").fit().params)
    expected = [hazard[i] * sum(1 / hazard[time >= t].sum() for t in time[event] if t <= time[i]) for i in range(40)]
    np.testing.assert_allclose(martingale_residuals(time, event, columns), event - np.array(expected), atol=1e-5)


def test_a_level_without_events_has_no_residuals():
    event = np.arange(20) < 10
    found = martingale_residuals(np.arange(20.0) % 10, event, np.where(event, 1.0, -1)[:, None])
    alone = martingale_residuals(np.arange(10.0), event[:10], np.empty((10, 0)))
    np.testing.assert_allclose(found, np.pad(alone, (0, 10)), atol=1e-5)


def test_planted_effects_are_found_and_ranked_as_by_a_cox_model(fitted):
    table = spide.get.results(fitted).query("niche_type == 'type_1'")
    calls = table[table["qvalue"] < 0.05]
    assert set(calls["gene"]) == {"gene_1", "gene_2", "gene_3"} and (calls["estimate"] > 0).all()
    assert set(table["contrast"]) == {"hazard of the event"}
    outcome, cox = fitted.obs.groupby("patient")[["days", "died", "age"]].first(), {}
    assert f"with {outcome['died'].sum()} events" in repr(spide.get.summary(fitted))
    for row, (gene, index, niche) in table.nlargest(15, "mean_count")[TRIPLET[:3]].iterrows():
        own = spide.get.slopes(fitted, gene=gene, index=index, niche=niche).join(outcome, on="sample").dropna()
        cox[row] = PHReg(own["days"], own[["slope", "age"]], own["died"]).fit().tvalues[0]
    assert table["stat"].corr(pd.Series(cox), "spearman") > 0.85


def test_times_and_events_as_users_store_them(fitted):
    adata = fitted[np.random.default_rng(0).permutation(fitted.n_obs)].copy()
    adata.obs["days"] = (adata.obs["days"] / 30.4).astype(str).astype("category")
    adata.obs["died"] = adata.obs["died"].astype(float)
    assert_same_results(analyse(adata, **SURVIVAL), fitted)
    adata.obs["days"] = pd.to_timedelta(adata.obs["days"].astype(float), "D")
    assert_same_results(analyse(adata, **SURVIVAL), fitted)


def test_a_patient_with_no_outcome_is_left_out_and_not_censored(fitted):
    adata = fitted.copy()
    adata.obs["died"] = adata.obs["died"].astype("boolean").mask(adata.obs["patient"] == "P03")
    assert spide.get.results(analyse(adata, **SURVIVAL))["n_samples"].max() == 29
    assert spide.get.excluded(adata).query("name == 'P03'")["reason"].tolist() == ["no value in obs['died']"]


def test_a_stored_fit_is_resumed_until_the_outcome_changes(fitted, tmp_path):
    fitted.copy().write_h5ad(tmp_path / "fit.h5ad")
    adata = ad.read_h5ad(tmp_path / "fit.h5ad")
    spide.tl.calibrate(adata, null="labels", n=10, rng=0, progress=False)
    assert spide.get.calibration(adata).query("by == 'index_type'")["null_lambda"].item() == pytest.approx(1, abs=0.3)
    adata.obs["died"] |= adata.obs["patient"].cat.codes < 10
    with pytest.raises(ValueError, match="have changed since the fit"):
        spide.get.slopes(adata, gene="gene_1", index="type_0", niche="type_1")


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"died": lambda obs: obs["patient"].cat.codes < 5}, {}, "has 5 events.*fewer covariates"),
        ({"died": False}, {}, "has 0 events"),
        ({"died": lambda obs: obs["died"] + 1}, {}, "True or 1"),
        ({"died": lambda obs: np.where(obs["died"], "dead", "alive")}, {}, "True or 1"),
        ({"days": lambda obs: obs["days"] - 100}, {}, "at least 0"),
        ({"days": pd.Timestamp("2020-01-01")}, {}, "at least 0"),
        ({"days": lambda obs: obs["area"]}, {}, "one time and one event per patient"),
        ({"days": 5, "died": True}, {"covariates": None}, "Nothing is left to explain"),
        ({}, {"covariates": "days"}, "part of the outcome"),
        ({}, {"condition": None}, "needs `condition`"),
        ({}, {"interaction": "slide"}, "it is a time"),
    ],
)
def test_refusals(fitted, change, arguments, message):
    adata = fitted.copy()
    adata.obs = adata.obs.assign(**change)
    with pytest.raises(ValueError, match=message):
        fit(adata, **SURVIVAL | arguments)
