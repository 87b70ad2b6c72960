import numpy as np
import pytest
from helpers import analyse, assert_recovered, assert_same_results, by_triplet, fit, niches, planted, simulate

import spide_scverse as spide


def false_calls(adata, test):
    calls = by_triplet(spide.get.results(adata, test=test, fdr=0.05))
    return len(calls.index.difference(planted(adata, test).index))


DESIGNS = {
    "several sections": ({"n_sections": 3, "n_cells": 200}, {}),
    "three against three": ({"n_samples": 6, "n_cells": 900}, {}),
    "three conditions": ({"design": "three_groups", "n_samples": 18}, {"reference": "control"}),
    "continuous": ({"design": "continuous"}, {}),
    "paired": ({"design": "paired", "n_samples": 6}, {}),
    "difference of differences": ({"design": "paired_groups", "n_cells": 700}, {"interaction": "group"}),
    "covariates": ({"n_samples": 16, "covariate_effect": 0.3}, {"covariates": ["age", "slide", "area"]}),
}
# Where these seeds fall short of finding every effect within a tenth of its size.
BOUNDS = {
    ("three against three", "pooled"): {"recall": 5 / 6},
    ("three conditions", "pooled"): {"recall": 5 / 9},
    ("difference of differences", "condition"): {"recall": 0.75, "bias": 0.14},
    ("covariates", "condition"): {"recall": 0.5, "bias": 0.12, "errors": 3.7},
}


@pytest.mark.parametrize("design", DESIGNS)
def test_planted_effects_are_found_at_their_size(design):
    simulated, fitted = DESIGNS[design]
    adata = analyse(simulate(n_genes=100, slope_variation=0.03, flat_response=0.7, **simulated), **fitted)
    for test in ("condition", "pooled"):
        assert_recovered(adata, test, **BOUNDS.get((design, test), {}))
        assert false_calls(adata, test) <= 2


def test_very_unequal_arms():
    adata = simulate(n_samples=24, n_genes=100)
    adata = analyse(adata[~adata.obs["patient"].isin([f"P{number:02}" for number in range(8)])].copy())
    assert_recovered(adata)
    summary = spide.get.summary(adata).loc["treated - control"]
    assert summary.loc["type_0", ["n_reference", "n_other"]].tolist() == [4, 12] and summary["imbalanced"].all()


def test_the_reference_sets_the_sign(adata, clean):
    flipped, original = (by_triplet(spide.get.results(of)) for of in (analyse(adata, reference="treated"), clean))
    assert set(flipped.index.get_level_values("contrast")) == {"control - treated"}
    np.testing.assert_allclose(flipped["estimate"], -original["estimate"], atol=1e-4)


def test_all_contrasts_are_those_of_each_reference():
    adata = analyse(simulate(design="three_groups", n_samples=12), contrasts="all")
    names = {"treated - control", "combined - control", "treated - combined"}
    assert set(spide.get.results(adata)["contrast"]) == names
    found, columns = by_triplet(spide.get.results(adata)), ["estimate", "df", "slope_reference", "n_reference"]
    for reference in ("control", "combined"):
        alone = spide.get.results(analyse(adata.copy(), reference=reference))
        alone = by_triplet(alone[alone["contrast"].isin(names)])
        np.testing.assert_allclose(found.loc[alone.index, columns], alone[columns], atol=2e-3)

    adata.obs["condition"] = adata.obs["condition"].cat.reorder_categories(["combined", "treated", "control"])
    spide.tl.calibrate(adata, null="labels", n=1, rng=0, progress=False)
    assert set(spide.get.calibration(adata)["contrast"]) == names


def test_all_contrasts_of_an_interaction():
    adata = simulate(design="paired_groups", n_samples=12, n_cells=300)
    adata.obs["group"] = np.array(["a", "b", "c"])[adata.obs["patient"].cat.codes // 4]
    every = analyse(adata.copy(), interaction="group", contrasts="all")
    assert spide.get.results(every)["contrast"].nunique() == 3
    alone = by_triplet(spide.get.results(analyse(adata, interaction="group", interaction_reference="b")))
    found = by_triplet(spide.get.results(every))["estimate"]
    both = found.index.intersection(alone.index)
    assert set(both.get_level_values("contrast")) == {"(after - before) in c - (after - before) in b"}
    np.testing.assert_allclose(found[both], alone["estimate"][both], atol=2e-3)


def test_all_contrasts_need_levels_and_not_too_many():
    adata = niches(simulate(design="continuous", n_samples=30, n_cells=100))
    adata.obs["arm"] = (adata.obs["patient"].cat.codes // 2).astype(str)
    for arguments, message in [
        ({}, "is continuous"),
        ({"condition": None}, "needs `condition`"),
        ({"condition": "arm"}, "105 contrasts"),
        ({"contrasts": "al"}, "'all'"),
        ({"measure": "intensities"}, "'intensity'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(adata, **{"contrasts": "all"} | arguments)


def test_rows_are_in_order_of_qvalue_then_pvalue(clean):
    table = spide.get.results(clean)
    assert not table["pvalue"].is_monotonic_increasing
    assert table.sort_values(["qvalue", "pvalue"], kind="stable").index.is_monotonic_increasing


def test_a_continuous_condition_is_per_unit():
    adata = analyse(simulate(design="continuous"))
    rescaled = adata.copy()
    rescaled.obs["condition"] = 2000 + 10 * rescaled.obs["condition"]
    found, expected = (by_triplet(spide.get.results(of)) for of in (analyse(rescaled), adata))
    np.testing.assert_allclose(10 * found["estimate"], expected["estimate"], atol=1e-4)
    np.testing.assert_allclose(found["stat"], expected["stat"], atol=1e-3)


def test_pairing_finds_more_than_ignoring_it():
    adata = simulate(design="paired", n_genes=100, n_condition=20, effect=0.4, slope_variation=0.25)
    paired, ignored = (planted(analyse(adata.copy(), sample_key=key)) for key in ("patient", "section"))
    assert (paired["qvalue"] < 0.05).sum() > (ignored["qvalue"] < 0.05).sum() + 3


def test_a_few_pairs_among_unpaired_patients_lose_nobody():
    adata = simulate(n_samples=12)
    adata.obs["patient"] = adata.obs["patient"].astype(str).replace({"P11": "P00"})
    assert_recovered(analyse(adata))
    assert spide.get.results(adata)[["n_samples", "n_reference", "n_other"]].max().tolist() == [11, 6, 6]


def test_each_interaction_is_the_contrast_that_it_names():
    adata = simulate(design="paired_groups", n_samples=12, n_genes=60, n_sections=2, n_cells=300)
    obs = adata.obs
    obs["group"] = np.where(obs["patient"].isin(["P00", "P01", "P02"]), "another", obs["group"])
    obs["condition"] = np.where(obs["section"].str.endswith("-1"), "again", obs["condition"])
    analyse(adata, reference="before", interaction="group", interaction_reference="control")
    rows = (
        by_triplet(spide.get.results(adata))
        .reset_index("contrast")
        .join(planted(adata)["truth"].droplevel("contrast"), how="inner")
    )
    share = (rows["estimate"] / rows["truth"]).groupby(rows["contrast"]).mean()
    assert len(share) == 4
    for contrast, found in share.items():
        assert found == pytest.approx(float(contrast.startswith("(after - before) in treated")), abs=0.35)


@pytest.mark.parametrize("argument", [{"within": "subtype"}, {"covariates": "subtype"}])
def test_a_change_in_the_mix_of_subtypes_is_not_regulation(argument):
    adata = simulate(n_genes=200, subtype_effect=1.5)
    assert false_calls(analyse(adata.copy()), "pooled") >= 5
    assert false_calls(analyse(adata, **argument), "pooled") <= 1
    assert_recovered(adata, "pooled", recall=2 / 3, bias=0.15)


def test_a_numeric_cell_covariate_is_adjusted_for():
    adata = simulate(n_samples=12, n_genes=100, covariate_effect=0.5)
    assert false_calls(analyse(adata.copy(), covariates=["age", "slide"]), "pooled") >= 5
    assert false_calls(analyse(adata, covariates=["age", "slide", "area"]), "pooled") <= 1
    assert "'area' is fitted per cell, as a number" in repr(spide.get.summary(adata))


def test_a_patient_covariate_takes_up_what_it_explains():
    adata = simulate(n_samples=16, n_genes=100, design="continuous", n_condition=10)
    adata.obs["dose"] = adata.obs["condition"]
    adata.obs["high"] = adata.obs["patient"].cat.codes.isin([3, 6, 9, 11, 12, 13, 14, 15])
    triplets = planted(analyse(adata)).index.droplevel("contrast")

    def statistics(**arguments):
        results = by_triplet(spide.get.results(analyse(adata, condition="high", **arguments)))
        return results["stat"].droplevel("contrast")[triplets]

    assert abs(statistics()).mean() > 2
    assert abs(statistics(covariates="dose")).mean() < 1.2


def test_categories_are_never_fitted_as_their_codes():
    adata = analyse(simulate(n_samples=12), covariates="slide")
    coded = adata.copy()
    coded.obs["slide"] = np.array([7, 1, 30])[coded.obs["slide"].cat.codes]
    assert_same_results(analyse(coded, covariates="slide"), adata)
    assert "'slide' is fitted per patient, as 3 levels" in repr(spide.get.summary(coded))


def test_a_covariate_of_sections_splits_the_patients():
    adata = simulate(n_sections=2)
    adata.obs["site"] = adata.obs["section"].str[-1]
    assert_recovered(analyse(adata, covariates="site"))
    assert spide.get.results(adata)["n_samples"].max() == 8
