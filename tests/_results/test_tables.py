import re

import numpy as np
import pandas as pd
import pytest
from helpers import analyse, by_triplet, planted, simulate
from scipy import stats
from statsmodels.stats.multitest import multipletests

import spide_scverse as spide


@pytest.fixture(scope="module")
def two_bandwidths(cohort):
    return analyse(cohort.copy(), {"sigma": (30, 60)})


def test_the_columns_agree_with_each_other(clean):
    table = spide.get.results(clean)
    assert " ".join(table.columns) == (
        "gene index_type niche_type contrast sigma estimate se ci_low ci_high estimate_per_sd log2fc stat df pvalue "
        "qvalue weight n_bandwidths n_samples detected mean_count slope_reference slope_other n_reference n_other "
        "niche_shift estimate_uncorrected leaked_share leak_suspect marker_ratio leak_source"
    )
    assert table["qvalue"].is_monotonic_increasing
    np.testing.assert_allclose(2 * stats.norm.sf(abs(table["stat"])), table["pvalue"])
    np.testing.assert_allclose(table["qvalue"], multipletests(table["pvalue"] / table["weight"], method="fdr_bh")[1])
    np.testing.assert_allclose(table["slope_other"] - table["slope_reference"], table["estimate"])
    assert (np.sign(table["stat"]) == np.sign(table["estimate"])).all()
    assert ((table["ci_low"] * table["ci_high"] > 0) == (table["pvalue"] < 0.05)).all()
    assert len(spide.get.results(clean, fdr=0.05)) == (table["qvalue"] <= 0.05).sum() > 0


def test_the_descriptive_columns_match_the_cells(clean):
    row, obs = spide.get.results(clean).iloc[0], clean.obs
    counts, own = clean.to_df(), obs["cell_type"] == row["index_type"]
    niche = np.log1p(spide.get.niches(clean)[row["niche_type"]][own])
    centred = niche - niche.groupby(obs["section"], observed=True).transform("mean")
    totals = counts.groupby(obs["cell_type"], observed=True).sum()
    share = totals[row["gene"]] / totals.sum(axis=1)
    level = (
        niche.groupby([obs["condition"], obs["patient"]], observed=True)
        .mean()
        .groupby("condition", observed=True)
        .mean()
    )
    expected = {
        "estimate_per_sd": row["estimate"] * centred.std(ddof=0),
        "log2fc": row["estimate"] * (centred.quantile(0.9) - centred.quantile(0.1)) / np.log(2),
        "detected": (counts[row["gene"]][own] > 0).mean(),
        "marker_ratio": share[row["niche_type"]] / share[row["index_type"]],
        "niche_shift": (level["treated"] - level["control"]) / centred.std(ddof=0),
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)


def test_a_changed_table_leaves_the_stored_one_alone(adata):
    for read, column in (
        (spide.get.results, "pvalue"),
        (spide.get.lambda_by_celltype, "lambda"),
        (spide.get.niches, "type_0"),
    ):
        table = read(analyse(adata))
        table.loc[:, column] = -1.0
        assert (read(adata)[column] >= 0).all()


def test_bandwidths_are_combined_and_the_best_is_shown(two_bandwidths, clean):
    combined = by_triplet(spide.get.results(two_bandwidths))
    each = {sigma: by_triplet(spide.get.results(two_bandwidths, sigma=sigma)) for sigma in (30, 60)}
    np.testing.assert_allclose(each[30]["stat"], by_triplet(spide.get.results(clean))["stat"], atol=5e-3)
    pvalues = pd.DataFrame({sigma: table["pvalue"] for sigma, table in each.items()}).dropna()
    combined = combined.loc[pvalues.index]
    np.testing.assert_allclose(
        combined["pvalue"], stats.cauchy.sf(stats.cauchy.isf(pvalues.clip(0, 0.99)).mean(1)), rtol=1e-4
    )
    assert (combined["sigma"] == pvalues.idxmax(axis=1).map({30: 60, 60: 30})).all()
    assert ((combined["ci_low"] * combined["ci_high"] > 0) == (pvalues.min(axis=1) < 0.025)).all()
    agrees = pd.DataFrame({sigma: table["estimate"] * combined["estimate"] > 0 for sigma, table in each.items()})
    assert (combined["n_bandwidths"] == ((pvalues < 0.05) & agrees.loc[pvalues.index]).sum(axis=1)).all()
    with pytest.raises(ValueError, match="30, 60"):
        spide.get.niches(two_bandwidths)


def test_lambda_is_per_type_and_bandwidth(two_bandwidths):
    table = spide.get.lambda_by_celltype(two_bandwidths, test="pooled").set_index(["index_type", "sigma"])
    assert len(table) == 6
    for (index_type, sigma), row in table.iterrows():
        stat = spide.get.results(two_bandwidths, test="pooled", sigma=sigma).query("index_type == @index_type")["stat"]
        assert row["lambda"] == pytest.approx((stat**2).median() / 0.4549, rel=1e-3)
        assert (row["n_tests"], row["n_samples"]) == (len(stat), 8)
        assert row["n_cells"] == (two_bandwidths.obs["cell_type"] == index_type).sum()


def test_without_a_condition_the_pooled_test_is_the_default(adata, clean):
    analyse(adata, condition=None)
    unweighted = clean.copy()
    spide.tl.test(unweighted, weighted=False)
    pd.testing.assert_frame_equal(spide.get.results(adata), spide.get.results(unweighted, test="pooled"))
    with pytest.raises(ValueError, match="no condition"):
        spide.get.results(adata, test="condition")


def test_each_patients_slope_matches_the_truth():
    adata = analyse(simulate(n_cells=1500, n_genes=100, leakage=0.05, one_sided=0))
    errors = []
    for (gene, index, niche, _), row in planted(adata).iterrows():
        slopes = spide.get.slopes(adata, gene=gene, index=index, niche=niche)
        truth = row["truth"] * np.where(slopes["condition"] == "treated", 0.5, -0.5)
        errors += list((slopes["slope"] - truth) / slopes["se"])
        assert row["slope_reference"] == pytest.approx(-row["truth"] / 2, abs=3 * row["se"])
    assert len(errors) == 32 and 0.6 < np.sqrt(np.mean(np.square(errors))) < 1.5


def test_the_estimate_without_a_patient_shows_who_carries_a_call(adata):
    niche = np.log1p(spide.get.niches(analyse(adata))["type_1"]).to_numpy()
    odd, dense = adata.obs.eval("patient == 'P05' and cell_type == 'type_0'").to_numpy(), adata.X.toarray()
    dense[odd, 0] = np.random.default_rng(0).poisson(3 * np.exp(2.5 * (niche[odd] - niche[odd].mean())))
    adata.X, triplet = dense, ("gene_0", "type_0", "type_1", "treated - control")
    slopes = spide.get.slopes(analyse(adata), gene="gene_0", index="type_0", niche="type_1").set_index("sample")
    refitted = by_triplet(spide.get.results(analyse(adata[adata.obs["patient"] != "P05"].copy()))).loc[triplet]
    assert slopes["estimate_without"]["P05"] == pytest.approx(refitted["estimate"], abs=0.5 * refitted["se"])
    assert slopes["estimate_without"].drop("P05").min() > refitted["estimate"] + refitted["se"]


def test_weights_find_more_effects_in_one_arm_and_leave_the_pvalues():
    adata = analyse(simulate(n_genes=400, n_condition=60, effect=0.35, one_sided=1))
    weighted = planted(adata)
    assert spide.get.results(adata)["weight"].mean() == pytest.approx(1)
    spide.tl.test(adata, weighted=False)
    assert (spide.get.results(adata)["weight"] == 1).all() and planted(adata)["pvalue"].equals(weighted["pvalue"])
    assert (weighted["qvalue"] <= 0.05).sum() > (planted(adata)["qvalue"] <= 0.05).sum()


def test_the_summary_gives_each_arms_leakage():
    clean, leaky = (simulate(n_genes=100, n_cells=800, leakage=share) for share in (0, 0.2))
    clean.X = np.where((clean.obs["condition"] == "treated").to_numpy()[:, None], leaky.X.toarray(), clean.X.toarray())
    control, treated = re.search(
        r"(\S+) in control, (\S+) in treated", repr(spide.get.summary(analyse(clean)))
    ).groups()
    throughout = re.search(r"(\S+) in treated", repr(spide.get.summary(analyse(leaky))))[1]
    assert (
        float(control) < 0.01 and float(treated) == pytest.approx(float(throughout), abs=0.03) and float(treated) > 0.1
    )


def test_slopes_use_the_bandwidth_of_the_results(two_bandwidths):
    for _, row in spide.get.results(two_bandwidths).drop_duplicates("sigma").iterrows():
        slopes = spide.get.slopes(two_bandwidths, gene=row["gene"], index=row["index_type"], niche=row["niche_type"])
        assert set(slopes["sigma"]) == {row["sigma"]}


def test_the_summary_counts_what_the_tables_hold(clean):
    summary, results = spide.get.summary(clean).loc["treated - control"], spide.get.results(clean)
    by_type = results.groupby("index_type", observed=True)
    assert summary["n_calls"].tolist() == by_type["qvalue"].agg(lambda q: (q <= 0.05).sum()).tolist()
    assert summary["share_tested"].tolist() == (by_type.size() / 80).tolist()
    assert summary[["n_reference", "n_other", "imbalanced"]].drop_duplicates().to_numpy().tolist() == [[4, 4, False]]
    assert "4 control, 4 treated" in repr(spide.get.summary(clean))
    assert "4 control, 4 treated" in spide.get.summary(clean)._repr_html_()


def test_effects_of_the_detectable_size_are_mostly_detected():
    adata = analyse(simulate(n_genes=300, n_condition=150, effect=np.linspace(0.1, 0.8, 30), mean_count=10))
    rows = planted(adata).reset_index().dropna(subset="estimate")
    detectable = spide.get.summary(adata).loc["treated - control", "detectable_log2fc"]
    size = abs(rows["truth"] * rows["log2fc"] / rows["estimate"]) / rows["index_type"].map(detectable)
    called = rows["qvalue"] <= 0.05
    assert called[size.between(0.9, 1.5)].mean() > 0.65 and called[size < 0.6].mean() < 0.4
