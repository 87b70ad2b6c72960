"""The checks against whole fits under the same choices, and against planted artefacts."""

from itertools import islice

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import TRIPLET, analyse, by_triplet, fit, simulate

import spide_scverse as spide
from spide_scverse._analyses.sensitivity import verdicts, without_each
from spide_scverse._fit.stream import Stream

PATIENTS = "without each patient"
SIZED = {"condition": None, "size_key": "size"}


def checked(adata, **arguments):
    spide.tl.sensitivity(adata, progress=False, **arguments)
    return adata


def rows_of(adata, check, test="condition"):
    return by_triplet(spide.get.sensitivity(adata, test=test).query("check == @check"))


def refitted(adata, **arguments):
    spide.tl.test(other := fit(adata.copy(), **arguments))
    return other


def assert_agrees(rows, whole, test="condition", errors=0.25):
    """With a whole fit's estimates, to a share of their errors; and with its errors."""
    wanted = by_triplet(spide.get.results(whole, test=test)).reindex(rows.index)
    assert len(rows) > 0
    np.testing.assert_allclose((rows["estimate"] - wanted["estimate"]) / wanted["se"], 0, atol=errors, equal_nan=False)
    np.testing.assert_allclose(rows["se"], wanted["se"], rtol=errors)


def without(adata, patient, **arguments):
    fewer = adata.copy()
    fewer.obs["patient"] = fewer.obs["patient"].where(fewer.obs["patient"] != patient)
    return refitted(fewer, **arguments)


def assert_agrees_without(adata, test="condition", **arguments):
    """With a whole fit that lacks the patient named most. That also learns its weights and adjustments anew."""
    rows = rows_of(adata, PATIENTS, test).dropna(subset="estimate")
    rows = rows[rows["left_out"] == (patient := rows["left_out"].mode()[0])]
    wanted = by_triplet(spide.get.results(without(adata, patient, **arguments), test=test)).reindex(rows.index)
    assert (abs(rows["estimate"] - wanted["estimate"]) / wanted["se"]).mean() < 0.4
    assert (rows["se"] / wanted["se"]).median() == pytest.approx(1, abs=0.25)


def lower(adata, genes, cells, to=0.25):
    counts, at = adata.X.toarray(), np.ix_(cells, adata.var_names.isin(genes))
    counts[at] = np.random.default_rng(0).binomial(counts[at], to)
    adata.X = type(adata.X)(counts)


@pytest.fixture(scope="module")
def retested(clean):
    return checked(clean.copy(), within="subtype", covariates=["age", "area"])


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        ("within subtype", {"within": "subtype"}),
        ("with age + area", {"covariates": ["age", "area"]}),
    ],
)
def test_a_check_is_the_fit_with_that_argument(retested, check, arguments):
    whole = refitted(retested, **arguments)
    for test in ("pooled", "condition"):
        assert_agrees(rows_of(retested, check, test), whole, test)


def test_the_patient_who_is_named_gives_the_fit_without_them(retested):
    assert_agrees_without(retested)
    assert_agrees_without(retested, "pooled")


def test_every_call_has_every_check(retested):
    calls, wide = spide.get.results(retested, fdr=0.05), spide.get.sensitivity(retested, level="call")
    own = [*TRIPLET, "sigma", "estimate", "pvalue", "qvalue"]
    pd.testing.assert_frame_equal(wide[own].astype(str), calls[own].astype(str))
    checks = ["within subtype", "with age", "with area", "with age + area", PATIENTS]
    assert wide.columns.tolist() == [*own, "survives", *checks]
    assert wide["survives"].equals((wide[checks] == "holds").all(axis=1))


def test_artefacts_fail_their_own_check_and_true_effects_pass():
    adata = simulate(n_samples=10, n_cells=1000, n_genes=80, n_pooled=8, n_condition=0)
    obs, free = adata.obs, adata.var_names.difference(adata.uns["truth"]["gene"])
    x = pd.Series(adata.obsm["spatial"][:, 0], obs.index).groupby(obs["section"]).rank(pct=True)
    obs["domain"] = np.where(x > 0.5, "deep", "shallow")
    # A fourth type lives in the deep domain, and does nothing to its neighbours.
    is_fourth = (x > 0.5) & (obs["cell_type"] == "type_2") & (np.random.default_rng(0).random(len(obs)) < 0.5)
    obs["cell_type"] = obs["cell_type"].astype(str).mask(is_fourth, "type_3")
    planted = {"subtype": free[:8], "domain": free[8:16]}
    lower(adata, planted["subtype"], obs["subtype"] == "b")
    lower(adata, planted["domain"], obs["domain"] == "deep")
    checked(analyse(adata, condition=None), within=list(planted))

    calls = spide.get.sensitivity(adata, level="call")
    for (name, genes), other in zip(planted.items(), reversed(planted), strict=True):
        own = calls[calls["gene"].isin(genes)]
        assert len(own) >= 10
        assert (own[f"within {name}"] != "holds").mean() >= 0.9 and (own[f"within {other}"] == "holds").mean() >= 0.85
    true = calls.merge(adata.uns["truth"], on=TRIPLET)
    assert len(true) >= 6 and true["survives"].mean() >= 0.85


def test_a_call_that_one_patient_carries_shrinks_without_them():
    adata = simulate(n_pooled=0, n_condition=0, n_cells=1000, mean_count=5)
    lower(adata, ["gene_0"], (adata.obs["patient"] == "P03") & (adata.obs["subtype"] == "b"), 0)
    checked(analyse(adata, condition=None, method="mixed"), fdr=0.5)
    calls = spide.get.sensitivity(adata).query("gene == 'gene_0' and niche_type == 'type_0'")
    assert len(calls) and set(calls["left_out"]) == {"P03"} and not calls["survives"].any()


def with_a_typical_slope(where):
    """One subtype has less of every gene than its size says, so the typical gene follows the mix."""
    adata = simulate(n_genes=110, n_condition=0, n_pooled=10, mean_count=4)
    outside = 2 * np.ravel(adata.X.sum(1))
    lower(adata, adata.var_names, adata.obs.eval(where), 0.1)
    adata.obs["size"] = outside + np.ravel(adata.X.sum(1))
    return analyse(adata, **SIZED)


def centre_moved(adata, other):
    return abs(adata.uns["spide"]["fit"]["centre"] - other.uns["spide"]["fit"]["centre"]).max()


def test_the_typical_gene_is_that_within_the_levels():
    adata = checked(with_a_typical_slope("subtype == 'b'"), within="subtype")
    whole = refitted(adata, within="subtype", **SIZED)
    assert centre_moved(adata, whole) > 0.2
    assert_agrees(rows_of(adata, "within subtype", "pooled").dropna(subset="estimate"), whole, "pooled")


def test_the_typical_gene_is_that_without_the_patient(monkeypatch):
    adata = with_a_typical_slope("subtype == 'b' and patient == 'P00'")
    monkeypatch.setattr(verdicts, "without_each", lambda *given: islice(without_each.without_each(*given), 1))
    rows, whole = rows_of(checked(adata, fdr=1), PATIENTS, "pooled"), without(adata, "P00", **SIZED)
    gap = rows["estimate"] - by_triplet(spide.get.results(whole))["estimate"]
    by_pair = gap.groupby(["index_type", "niche_type"]).median()
    assert centre_moved(adata, whole) > 0.03 and abs(by_pair).max() < 0.02


def test_each_bandwidth_has_the_stored_test(adata):
    checked(analyse(adata, {"sigma": [15, 30]}))
    for sigma in (15, 30):
        rows = rows_of(adata, f"at {sigma} µm")
        wanted = by_triplet(spide.get.results(adata, sigma=sigma)).reindex(rows.index)
        columns = ["sigma", "estimate", "se", "ci_low", "pvalue"]
        np.testing.assert_allclose(rows[columns], wanted[columns], rtol=1e-3)


@pytest.mark.parametrize(
    ("simulated", "arguments"),
    [
        ({}, {"method": "two_stage"}),
        ({}, {"method": "mixed", "random": "slope"}),
        ({"design": "paired", "n_samples": 6}, {"reference": "before"}),
        ({"design": "continuous"}, {}),
        ({"measure": "intensity", "mean_count": 10}, {"measure": "intensity"}),
        ({"design": "three_groups", "n_samples": 12}, {"reference": "control", "contrasts": "all"}),
        ({}, {"genes": [f"gene_{number}" for number in range(25)], "index": ["type_0", "type_1"]}),
    ],
)
def test_other_methods_and_designs(simulated, arguments):
    adata = checked(analyse(simulate(**simulated), **arguments), within="subtype", fdr=0.2)
    assert_agrees(rows_of(adata, "within subtype"), refitted(adata, within="subtype", **arguments))
    assert_agrees_without(adata, **arguments)


def test_gradients_and_ligands(adata):
    x = pd.Series(adata.obsm["spatial"][:, 0], adata.obs_names).groupby(adata.obs["section"]).rank(pct=True)
    adata.obs["depth"] = x
    lower(adata, ["gene_5", "gene_6"], x > 0.5)
    lower(adata, ["gene_7"], (x > 0.5) & (adata.obs["cell_type"] == "type_1"), 0.05)
    niches = {"gradients": ["depth"], "ligands": {"gene_5": "type_0"}, "sigma": [20, 30]}
    checked(analyse(adata, niches, condition=None), within="subtype", fdr=0.2)
    table, whole = spide.get.sensitivity(adata), refitted(adata, condition=None, within="subtype")
    assert "bandwidth" not in set(table.query("niche_type == 'depth'")["kind"])
    for niche in ("depth", "gene_5 from type_0"):
        rows = table[(table["niche_type"] == niche) & (table["kind"] == "within")].dropna(subset="estimate")
        assert len(rows)
        for sigma, own in rows.fillna({"sigma": 20}).groupby("sigma"):
            wanted = by_triplet(spide.get.results(whole, sigma=sigma)).reindex(by_triplet(own).index)
            np.testing.assert_allclose(by_triplet(own)["estimate"], wanted["estimate"], rtol=0.05)
            np.testing.assert_allclose(by_triplet(own)["se"], wanted["se"], rtol=0.25)
    assert table.query("niche_type == 'depth' and gene == 'gene_6'")["survives"].all()


def test_spots():
    adata = simulate(spots=True, n_cells=300, n_genes=60, mean_count=3)
    adata.obs["side"] = np.arange(adata.n_obs) % 2
    checked(analyse(adata, {"cluster_key": None, "proportions_key": "proportions", "sigma": 150}), within="side")
    assert_agrees(rows_of(adata, "within side", "pooled"), refitted(adata, within="side"), "pooled")
    assert_agrees_without(adata, "pooled")


def test_levels_are_nested_in_those_of_the_fit(adata):
    adata.obs["side"] = adata.obsm["spatial"][:, 0] // 150
    adata.obs["both"] = adata.obs["side"].astype(str) + adata.obs["subtype"].astype(str)
    checked(analyse(adata, within="subtype"), within="side")
    assert_agrees(rows_of(adata, "within side"), refitted(adata, within="both"))


def test_missing_values_leave_out_their_cells_and_patients(clean):
    adata = clean.copy()
    obs = adata.obs
    obs["subtype"] = obs["subtype"].where(obs["cell_type"] != "type_1")
    obs["age"] = obs["age"].where(obs["patient"] != "P00")
    checked(adata, within="subtype", covariates="age")
    rows = spide.get.sensitivity(adata, test="pooled").query("kind == 'within'")
    assert (rows["outcome"] == "untested").equals(rows["index_type"] == "type_1") and rows["outcome"].nunique() > 1
    assert_agrees(rows_of(adata, "with age", "pooled"), refitted(adata, covariates="age"), "pooled")


def test_only_the_called_genes_and_a_fixed_sample_are_refitted(monkeypatch):
    adata = analyse(simulate(n_genes=600, n_cells=300, n_pooled=0, n_condition=2, effect=1), min_detected=20)
    calls, refitted_genes, original = spide.get.results(adata, fdr=0.05), [], Stream.map

    def counting(stream, requests, bar=None):
        refitted_genes.extend(len(request.genes) for request in requests)
        return original(stream, requests, bar)

    monkeypatch.setattr(Stream, "map", counting)
    checked(adata, within="subtype", test="condition")
    assert 0 < sum(refitted_genes) <= 2 * (len(calls) + 64 * calls["index_type"].nunique())


def test_many_patients_are_left_out_a_few_at_a_time(clean, monkeypatch):
    monkeypatch.setattr(without_each, "MAX_FOLDS", 4)
    rows = rows_of(checked(clean.copy()), PATIENTS, "pooled")
    assert set(rows["left_out"]) <= {f"P0{first}, P0{first + 4}" for first in range(4)} and rows["survives"].any()


def test_the_order_of_cells_and_genes_does_not_matter(clean, retested):
    adata = checked(clean[::-1, ::-1].copy(), within="subtype", covariates=["age", "area"])
    pd.testing.assert_frame_equal(spide.get.sensitivity(adata), spide.get.sensitivity(retested), rtol=0.01)


@pytest.mark.parametrize("fdr", [0.05, 0])
def test_it_survives_saving(clean, tmp_path, fdr):
    adata = checked(clean.copy(), within="subtype", fdr=fdr)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    saved = ad.read_h5ad(tmp_path / "saved.h5ad", backed="r")
    for step in (lambda adata: adata, lambda on_disk: checked(on_disk, within="subtype", fdr=fdr)):
        step(saved)
        for level in ("check", "call"):
            found, wanted = (spide.get.sensitivity(of, level=level) for of in (saved, adata))
            pd.testing.assert_frame_equal(found, wanted, check_categorical=bool(fdr))
            assert found.empty == (fdr == 0)


def test_it_is_dropped_with_the_test(retested):
    spide.tl.test(adata := retested.copy(), weighted=False)
    with pytest.raises(ValueError, match=r"no result of `tl\.sensitivity`"):
        spide.get.sensitivity(adata)


def test_a_test_that_was_not_retested(clean):
    adata = checked(clean.copy(), test="pooled")
    assert set(spide.get.sensitivity(adata)["contrast"]) == {"pooled"}
    with pytest.raises(ValueError, match="not retested"):
        spide.get.sensitivity(adata, test="condition")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"within": "subtypes"}, "Did you mean 'subtype'"),
        ({"within": "slide"}, "would check nothing"),
        ({"within": "cell_type"}, "would check nothing"),
        ({"within": "area"}, "levels; the limit"),
        ({"within": "empty"}, "0 patients"),
        ({"covariates": "condition"}, "confounded"),
        ({"covariates": "empty"}, "does not vary"),
        ({"test": "celltype"}, "not among the tests"),
        ({"fdr": 5}, "between 0 and 1"),
    ],
)
def test_refusals_keep_the_earlier_result(retested, arguments, message):
    adata = retested.copy()
    adata.obs["empty"] = np.nan
    with pytest.raises(ValueError, match=message):
        checked(adata, **arguments)
    pd.testing.assert_frame_equal(spide.get.sensitivity(adata), spide.get.sensitivity(retested))
