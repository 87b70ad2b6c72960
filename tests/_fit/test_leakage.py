import numpy as np
import pandas as pd
import pytest
from helpers import analyse, by_triplet, planted, simulate

import spide_scverse as spide
from spide_scverse._data.stored import store

SPILL = {"n_samples": 10, "n_types": 4, "n_genes": 150, "n_cells": 1000, "mean_count": 0.6, "markers": 4}
SPILL |= {"leakage": 0.1, "far_leakage": 0.1, "leakage_variation": 0.4}


def false_calls(adata, test, **arguments):
    calls = by_triplet(spide.get.results(analyse(adata, **arguments), test=test, fdr=0.05))
    return calls[~calls.index.isin(by_triplet(adata.uns["truth"]).index)].reset_index()


def rates(adata):
    leakage = store.read_fit(adata, "spide").leakage
    return leakage.by_source.mean(1)[:, None] * leakage.by_type.mean() * leakage.by_unit


@pytest.mark.parametrize(("near", "far"), [(0.15, 0), (0, 0.15)])
def test_the_rates_are_recovered_at_their_range(near, far):
    found = rates(analyse(simulate(**SPILL | {"leakage": near, "far_leakage": far, "leakage_variation": 0}))).mean(1)
    np.testing.assert_allclose(found, np.array([near, far]) / 0.85, atol=0.035)


def test_without_leakage_nothing_is_changed():
    adata = simulate(n_genes=150)
    found, expected = (spide.get.results(analyse(adata, leakage=leakage)) for leakage in (True, False))
    pd.testing.assert_frame_equal(found.drop(columns="leaked_share"), expected.drop(columns="leaked_share"))
    assert (found["leaked_share"] == 0).all() and expected["leaked_share"].isna().all()


def test_leaked_markers_are_not_called_even_with_cells_out_of_plane():
    adata = simulate(**SPILL, unseen=0.2)
    ignored = false_calls(adata, "pooled", leakage=False)
    assert len(ignored) > 40 and len(false_calls(adata, "pooled")) <= 1
    rows = by_triplet(spide.get.results(adata, test="pooled")).join(
        by_triplet(ignored), how="inner", rsuffix="_ignored"
    )
    markers = rows.query("marker_ratio > 4 and estimate_ignored > 0").reset_index()
    assert (markers["leak_source"].astype(str) == markers["niche_type"]).mean() > 0.9
    assert markers["leak_suspect"].mean() > 0.9
    assert (markers["estimate_uncorrected"] / markers["estimate_ignored"]).median() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("design", ["two_groups", "paired", "continuous"])
def test_leakage_that_differs_with_the_condition_is_not_called(design):
    adata = simulate(**SPILL | {"leakage": 0.05, "far_leakage": 0.05}, treated_leakage=3, design=design)
    arguments = {"reference": "before"} if design == "paired" else {}
    assert len(false_calls(adata, "condition", leakage=False, **arguments)) >= 8
    n_flat = len(spide.get.results(adata, test="celltype", fdr=0.05))
    assert len(false_calls(adata, "condition", **arguments)) <= 1
    assert len(spide.get.results(adata, test="celltype", fdr=0.05)) <= 2 < n_flat


@pytest.mark.parametrize("method", [{}, {"method": "mixed"}, {"method": "two_stage", "stage1": "nb"}])
def test_estimates_are_for_the_cells_own_counts(method):
    adata = simulate(
        **SPILL | {"leakage": 0.25, "far_leakage": 0, "markers": 2, "n_genes": 200}, n_pooled=80, effect=0.25
    )
    rows = planted(analyse(adata, **method), "pooled").query("leaked_share > 0.15")
    own, diluted = ((rows[name] / rows["truth"]).median() for name in ("estimate", "estimate_uncorrected"))
    assert own == pytest.approx(1, abs=0.1) and diluted < 0.85


def test_a_neighbours_own_response_is_not_called_in_the_cells_that_it_leaks_into():
    genes = [f"gene_{number}" for number in range(20)]
    triplets = pd.DataFrame({"gene": genes, "index_type": "type_0", "niche_type": "type_1"})
    adata = simulate(**SPILL | {"far_leakage": 0.25, "n_cells": 2000, "n_genes": 200}, triplets=triplets, one_sided=0)

    def in_others(**arguments):
        calls = false_calls(adata, "pooled", **arguments)
        return len(calls[calls["gene"].isin(genes)].query("index_type != 'type_0' and niche_type == 'type_1'"))

    assert in_others(leakage=False) >= 5 and in_others() == 0


def with_gene(adata, mean):
    counts = adata.X.toarray()
    counts[:, 0] = np.random.default_rng(0).poisson(mean)
    adata.X = counts
    return adata


def test_a_marker_that_does_not_leak_is_not_called_downward():
    adata = simulate(**SPILL)
    rows = spide.get.results(
        analyse(with_gene(adata, np.where(adata.obs["cell_type"] == "type_0", 30, 4))), test="pooled"
    )
    rows = rows.query("gene == 'gene_0' and niche_type == 'type_0'")
    assert len(rows) >= 2 and (rows["estimate"] < -0.2).all()
    assert (rows["pvalue"] > 0.01).all() and (rows["ci_high"] > 0).all()


@pytest.mark.parametrize("counts", ["bright and tight", "one of a million"])
def test_one_odd_gene_does_not_set_a_types_rates(counts):
    adata = simulate(**SPILL)
    expected, mean = (
        store.read_fit(analyse(adata), "spide").leakage.by_source,
        200.0 * (adata.obs["cell_type"] == "type_0"),
    )
    if counts == "one of a million":
        mean = np.where(np.arange(adata.n_obs) == mean.argmax(), 1e6, 1)
    found = store.read_fit(analyse(with_gene(adata, mean)), "spide").leakage.by_source
    np.testing.assert_allclose(found, expected, atol=0.025)


def test_a_gene_that_a_neighbour_induces_and_expresses_is_found():
    triplets = pd.DataFrame({"gene": [f"gene_{n}" for n in range(40)], "index_type": "type_1", "niche_type": "type_0"})
    adata = analyse(simulate(**SPILL | {"n_genes": 250}, triplets=triplets, one_sided=0, effect=0.4))
    rows = planted(adata, "pooled").query("marker_ratio > 1.5 and leaked_share < 0.3")
    assert len(rows) >= 4 and (rows["qvalue"] < 0.05).mean() >= 0.8


def test_a_gene_with_no_counts_of_its_own_is_left_out_with_that_reason():
    adata = analyse(simulate(**SPILL | {"markers": 6}))
    left_out = spide.get.excluded(adata).query("reason.str.contains('counts of its own')")
    means = adata.to_df().groupby(adata.obs["cell_type"], observed=True).mean()
    assert len(left_out) > 30 and all(
        means.at[row.index_type, row.name] < means[row.name].max() / 5 for row in left_out.itertuples()
    )
    for test in ("pooled", "celltype"):
        assert (
            spide.get.results(adata, test=test)
            .merge(left_out.rename(columns={"name": "gene"}), on=["gene", "index_type"])
            .empty
        )


def test_patients_slopes_are_corrected_too():
    adata = analyse(simulate(**SPILL))
    rows = spide.get.results(adata, test="pooled").query("leak_suspect")
    row = rows.loc[rows["estimate_uncorrected"].idxmax()]
    triplet = {"gene": row["gene"], "index": row["index_type"], "niche": row["niche_type"]}
    slopes = spide.get.slopes(adata, **triplet)
    mean = np.average(slopes["slope"], weights=slopes["se"] ** -2)
    assert abs(mean - row["estimate"]) < 0.2 * row["estimate_uncorrected"]
