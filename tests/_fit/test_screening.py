"""The first look, against the exact algebra."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import analyse, assert_same_results, by_triplet, simulate
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from statsmodels.stats.multitest import multipletests

import spide_scverse as spide
from spide_scverse._arrays import centred_within
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.pools import Pools
from spide_scverse._cells.screen import GeneClass
from spide_scverse._cells.solver import solve
from spide_scverse._fit import context, driver, promise
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.by_class import Classes
from spide_scverse._stats.least_squares import weigh
from spide_scverse._stats.regressions import Regression, unit_design

TISSUE = {"n_types": 6, "n_genes": 80, "n_cells": 900, "spatial_field": 0.2, "slope_variation": 0.05, "leakage": 0.1}
CASES = {
    "two arms": ({"flat_response": 0.7}, {}),
    "40 cells a type": ({"n_types": 20, "n_cells": 800, "n_samples": 12, "n_genes": 40}, {}),
    "dim genes": ({"mean_count": 0.2}, {}),
    "paired": ({"design": "paired"}, {}),
    "three arms": ({"design": "three_groups", "n_samples": 12}, {"reference": "control"}),
    "continuous": ({"design": "continuous"}, {}),
    "sandwich": ({"n_samples": 12}, {"method": "sandwich"}),
}


@pytest.fixture
def screened(monkeypatch):
    monkeypatch.setattr(context, "MIN_WORK_TO_SCREEN", 0)


def both_tests(adata):
    return by_triplet(pd.concat([spide.get.results(adata, test=test) for test in ("pooled", "condition")]))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 5), st.booleans())
def test_genes_with_their_models_information_get_the_exact_algebra(seed, n_niches, paired):
    rng, arm = np.random.default_rng(seed), np.arange(12) % 2.0
    columns = torch.tensor(rng.normal(size=(12, 20, n_niches)))
    information, variance = columns.mT @ columns, torch.tensor(rng.random(n_niches) / 10)
    responses = torch.tensor(rng.normal(size=(2, 12, n_niches, 7)))
    regression = Regression(arm[:, None] - 0.5, np.arange(12) // 2, True)
    design = unit_design(regression if paired else Regression(np.c_[np.ones(12), arm], np.arange(12)), n_niches)
    genes = GeneClass(torch.arange(7), information, torch.ones(12, 1, 7), responses.float())
    found = Classes.weighed([genes], variance).test(design, torch.arange(0)).contrasts
    slopes, correction = responses.permute(0, 3, 1, 2)
    exact = across_patients(weigh(information.expand(7, -1, -1, -1), slopes, variance, correction), design)
    for name, values in vars(exact).items():
        np.testing.assert_allclose(getattr(found, name), values, rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_the_first_look_is_near_the_exact_algebra_and_calls_are_nearer(case, monkeypatch):
    cohort, arguments = CASES[case]
    adata = simulate(**TISSUE | cohort)
    monkeypatch.setattr(context, "MIN_WORK_TO_SCREEN", np.inf)
    exact = both_tests(analyse(adata, **arguments))
    monkeypatch.setattr(context, "MIN_WORK_TO_SCREEN", 0)
    found = both_tests(analyse(adata, **arguments))
    assert len(found.index.symmetric_difference(exact.index)) < 0.01 * len(exact)
    found, exact = found.align(exact, "inner")
    assert 0.01 < (found["stat"] - exact["stat"]).std() < 0.2
    assert (found["se"] / exact["se"]).median() == pytest.approx(1, abs=0.04)
    assert (found["pvalue"] < 0.05).mean() < 1.1 * (exact["pvalue"] < 0.05).mean()
    strong = (exact["pvalue"] < 1e-5) | (found["pvalue"] < 1e-5)
    assert strong.any() and (abs(found["estimate"] - exact["estimate"]) / exact["se"])[strong].max() < 0.2


def test_a_gene_does_not_depend_on_its_block_or_on_other_bandwidths(screened):
    adata = simulate(**TISSUE | {"n_types": 3})
    whole = analyse(adata.copy(), {"sigma": [20, 30]})
    assert_same_results(analyse(adata.copy(), {"sigma": [20, 30]}, block_size=16), whole, 0.01)
    alone, among = spide.get.results(analyse(adata)), spide.get.results(whole, sigma=30)
    np.testing.assert_allclose(by_triplet(alone)["stat"], by_triplet(among)["stat"], atol=1e-3)


@pytest.mark.parametrize("method", ["moderated", "sandwich"])
@pytest.mark.parametrize("n_with_counts", [0, 1])
def test_an_arm_that_all_but_lacks_a_gene_is_not_called(screened, n_with_counts, method):
    adata = simulate(n_samples=12, n_pooled=0, n_condition=0)
    treated = adata.obs["patient"][adata.obs["condition"] == "treated"].unique()
    counts = adata.X.toarray()
    lacking = adata.obs["patient"].isin(treated[n_with_counts:]) & (adata.obs["cell_type"] == "type_0")
    counts[lacking, :20] = 0
    adata.X = counts
    table = spide.get.results(analyse(adata, method=method)).query("index_type == 'type_0'")
    assert set(table["gene"]) == set(adata.var_names[20:])


def test_gene_sets_from_a_first_look_are_near_the_exact_ones(monkeypatch):
    adata, found = simulate(**TISSUE), []
    for work in (np.inf, 0):
        monkeypatch.setattr(context, "MIN_WORK_TO_SCREEN", work)
        spide.tl.gene_sets(analyse(adata), net={n: adata.var_names[n::5] for n in range(5)}, progress=False)
        table = spide.get.results(adata, test="gene_sets").astype({"niche_type": str})
        found.append(table.set_index(["gene_set", "index_type", "niche_type", "test"])["stat"])
    assert 0 < (found[0] - found[1]).std() < 0.3


def test_few_genes_go_on_to_the_exact_algebra(screened, monkeypatch):
    found = []
    monkeypatch.setattr(driver, "promising", lambda *given: found.append(promise.promising(*given)) or found[-1])
    analyse(simulate(**TISSUE))
    assert 0.01 < np.concatenate([wanted for wanted, _ in found]).mean() < 0.1


def test_fewer_genes_go_on_where_nothing_responds(screened, monkeypatch):
    def share_and_bar(**effects):
        found = []
        monkeypatch.setattr(driver, "promising", lambda *given: found.append(promise.promising(*given)) or found[-1])
        analyse(simulate(**TISSUE | {"n_genes": 250, "n_types": 4} | effects))
        wanted, bars = zip(*found, strict=True)
        return np.concatenate(wanted).mean(), np.median(bars, 0)[0]

    (few, strict), (more, lenient) = share_and_bar(n_pooled=0, n_condition=0), share_and_bar(n_pooled=60)
    assert few < 0.015 and 0.04 < more < 0.15 and lenient > 5 * strict


@given(st.integers(0, 1000), st.integers(0, 40))
def test_the_bar_is_benjamini_and_hochbergs_with_one_call_more(seed, n_effects):
    z = np.random.default_rng(seed).normal(size=(50, 2, 4))
    z[:n_effects, 0, 0] += 4
    z[-1] = np.nan
    pvalues = np.nan_to_num(2 * norm.sf(abs(z)), nan=1)
    called = [multipletests(pvalues[:, own].ravel(), promise.PILOT_FDR, "fdr_bh")[0].sum() for own in range(2)]
    np.testing.assert_allclose(promise._bars(z**2), promise.PILOT_FDR * (np.array(called) + 1) / 200)


def test_a_gene_whose_exact_fit_does_not_converge_is_listed(screened):
    adata = analyse(simulate(**TISSUE), max_iter=3, tol=1e-12)
    failed = spide.get.excluded(adata).query("reason == 'the fit did not converge'")
    assert len(failed.merge(adata.uns["truth"], left_on="name", right_on="gene")) >= 3


def test_pools_give_the_fit_of_their_cells():
    rng, stratum = np.random.default_rng(0), np.arange(3000) // 1000
    depth = centred_within(stratum, rng.normal(0, 0.5, (3000, 1)))
    counts = rng.poisson(np.exp(depth) * np.geomspace(0.1, 50, 20) * rng.gamma(3, 1 / 3, (3000, 20)))
    block = Block.of(CellDesign.of(depth, stratum, stratum, torch.device("cpu")), counts)
    pooled = Pools.of(depth, stratum, stratum, block.design).means(block)
    assert pooled.counts.numel() < counts.size / 20
    found, expected = (solve(one, Histogram.of(counts), 50, 1e-4).coefficients for one in (pooled, block))
    for name, values in vars(expected).items():
        np.testing.assert_allclose(getattr(found, name), values, atol=0.02, err_msg=name)
