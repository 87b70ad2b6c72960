import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import analyse, simulate
from matplotlib import pyplot
from scipy import optimize, stats

import spide_scverse as spide


def test_power_matches_the_noncentral_t_with_benjamini_and_hochberg():
    """With one bandwidth, no weights and a t-test, the pilot's errors give the answer in closed form."""
    pilot = analyse(simulate(n_genes=150, n_condition=0, n_pooled=0), method="sandwich")
    spide.tl.test(pilot, weighted=False)
    rows = spide.get.results(pilot)
    error = (rows["se"] * rows["log2fc"] / rows["estimate"]).to_numpy()
    for n_samples, log2fc in ((24, 0.8), (48, 0.5), (48, 0.8)):
        df, shift = rows["df"].median() / 6 * (n_samples - 2), log2fc / error * np.sqrt(n_samples / 8)

        def power(level, df=df, shift=shift):
            return stats.nct.sf(stats.t.isf(level / 2, df), df, shift).mean()

        level = optimize.brentq(lambda level: 0.05 * (0.9 * level + 0.1 * power(level)) - level, 1e-5, 0.05)
        found = spide.get.power(pilot, n_samples=n_samples, log2fc=log2fc, prevalence=0.1)["power"].item()
        assert found == pytest.approx(power(level), abs=0.07)


def test_a_small_pilot_predicts_a_larger_study():
    cohort = {"n_genes": 200, "n_condition": 120, "effect": 0.2, "slope_variation": 0.05}
    pilot, study = analyse(simulate(**cohort)), analyse(simulate(**cohort, n_samples=24, rng=2))
    rows = spide.get.results(study).merge(study.uns["truth"][["gene", "index_type", "niche_type", "contrast"]])
    log2fc, called = 0.2 * (rows["log2fc"] / rows["estimate_per_sd"]).mean(), (rows["qvalue"] <= 0.05).mean()
    predicted = spide.get.power(pilot, n_samples=24, n_cells=500, log2fc=log2fc, prevalence=0.1)["power"].item()
    assert 0.3 < called < 0.9 and predicted == pytest.approx(called, abs=0.1)


def test_more_of_anything_finds_more_but_tissue_cannot_replace_patients():
    pilot = analyse(simulate(slope_variation=0.3))
    table = spide.get.power(pilot, n_samples=[16, 64], n_sections=[1, 4], n_cells=[250, 1000], log2fc=[0.5, 1])
    power = table["power"].to_numpy().reshape(2, 2, 2, 2)
    assert all((np.diff(power, axis=axis) > 0).all() for axis in range(4))
    np.testing.assert_allclose(power[:, 0, 1], power[:, 1, 0])
    assert power[1, 0, 1, 1] > power[0, 1, 1, 1] + 0.1
    assert spide.get.power(pilot, n_samples=[2, 1000], log2fc=0)["power"].max() < 0.002


@pytest.mark.parametrize(
    ("simulated", "niches", "fitted"),
    [
        ({"leakage": 0.1}, {"sigma": [15, 30], "gradients": ["area"], "ligands": {"gene_3": "type_0"}}, {}),
        ({"design": "paired_groups", "n_cells": 300}, {}, {"interaction": "group"}),
        ({"design": "three_groups", "n_samples": 12}, {}, {"contrasts": "all", "covariates": ["age"]}),
        ({"design": "continuous"}, {}, {"method": "mixed"}),
        ({}, {}, {"condition": None, "method": "two_stage"}),
        ({"measure": "intensity"}, {}, {"measure": "intensity"}),
        ({"spots": True, "n_cells": 300}, {"cluster_key": None, "proportions_key": "proportions", "sigma": 150}, {}),
    ],
)
def test_every_kind_of_analysis(simulated, niches, fitted):
    pilot = analyse(simulate(**simulated), niches, **fitted)
    for niche in spide.get.results(pilot)["niche_type"].unique():
        small, large = spide.get.power(pilot, n_samples=[12, 400], log2fc=0.5, niche=niche)["power"]
        assert 0 <= small < large <= 1 and large > 0.5


def test_saving_changes_nothing(clean, tmp_path):
    clean.copy().write_h5ad(tmp_path / "pilot.h5ad")
    table = spide.get.power(ad.read_h5ad(tmp_path / "pilot.h5ad"))
    pd.testing.assert_frame_equal(table, spide.get.power(clean))
    assert table.iloc[0, :3].tolist() == [8, 1, clean.n_obs / 8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_samples": 8.5}, "whole numbers"),
        ({"n_samples": "many"}, "finite numbers"),
        ({"n_cells": 0}, "above 0"),
        ({"log2fc": []}, "one or more"),
        ({"prevalence": 5}, "share"),
        ({"n_samples": range(4, 10_000)}, "ask for fewer"),
        ({"index": "type_0", "niche": "type_0"}, "no such triplet"),
        ({"test": "pooled", "contrast": "treated - control"}, "`contrast`"),
    ],
)
def test_refusals(clean, arguments, message):
    with pytest.raises(ValueError, match=message):
        spide.get.power(clean, **arguments)


def test_the_plot_draws_the_table(clean):
    asked = {"n_samples": 16, "n_sections": [1, 2, 4], "log2fc": 1}
    with pyplot.rc_context({"font.size": 6}):
        ax = spide.pl.power(clean, **asked)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), spide.get.power(clean, **asked)[["n_sections", "power"]])
    assert ax.xaxis.label.get_size() == 6
    pyplot.close("all")
