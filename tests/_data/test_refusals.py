"""Wrong input is refused before the fit, with the cause and the fix, and the object stays as it was."""

import re

import anndata as ad
import numpy as np
import pytest
from helpers import analyse, assert_same_results, fit, niches, simulate

import spide_scverse as spide
from spide_scverse._fit import driver


@pytest.fixture
def refuses(monkeypatch):
    def check(step, adata, *words, **arguments):
        analysis, arrays = adata.uns.get("spide"), dict(adata.obsm)
        steps = list(analysis or [])
        with monkeypatch.context() as patch, pytest.raises(ValueError) as error:
            patch.setattr("spide_scverse.tl._fit.fit_cohort", lambda *_: pytest.fail("the fit began"))
            step(adata, **arguments)
        for word in words:
            assert word in str(error.value)
        assert adata.uns.get("spide") is analysis and list(analysis or []) == steps
        assert adata.obsm.keys() == arrays.keys() and all(adata.obsm[name] is arrays[name] for name in arrays)
        return str(error.value)

    return check


@pytest.mark.parametrize(
    ("value", "word"), [(0.5, "normalised"), (-1, "negative"), (np.nan, "NaN"), (np.inf, "infinite")]
)
def test_one_value_that_is_no_count(adata, refuses, value, word):
    adata.layers["scaled"], adata.layers["raw"], adata.X = adata.X / 3, adata.X, adata.X.astype(np.float32)
    adata.X.data[-1] = value
    refuses(fit, niches(adata), word, "layer='raw'")


def test_logged_counts_with_no_layer(adata, refuses):
    adata.X = adata.X.log1p()
    refuses(fit, niches(adata), "logged", "layer=")


@pytest.mark.parametrize(
    ("step", "argument", "near"),
    [
        (niches, {"cluster_key": "celltype"}, "cell_type"),
        (niches, {"library_key": "Section"}, "section"),
        (niches, {"spatial_key": "X_spatial"}, "spatial"),
        (niches, {"merge": {"both": ["type_0", "type1"]}}, "type_1"),
        (niches, {"edge": "digle"}, "diggle"),
        (fit, {"sample_key": "patients"}, "patient"),
        (fit, {"condition": "conditon"}, "condition"),
        (fit, {"reference": "Control"}, "control"),
        (fit, {"covariates": ["Age"]}, "age"),
        (fit, {"within": "subtypes"}, "subtype"),
        (fit, {"index": "Type_1"}, "type_1"),
        (fit, {"niche": ["type 2"]}, "type_2"),
        (fit, {"genes": ["gene_1", "GENE_12"]}, "gene_12"),
        (fit, {"device": "cua"}, "cuda"),
    ],
)
def test_misspelt_names(adata, refuses, step, argument, near):
    refuses(step, niches(adata), f"`{next(iter(argument))}`", f"Did you mean {near!r}", **argument)


@pytest.mark.parametrize(
    ("step", "arguments", "word"),
    [
        (niches, {"sigma": 0}, "above 0"),
        (niches, {"sigma": (30, -1)}, "above 0"),
        (niches, {"sigma": np.nan}, "above 0"),
        (niches, {"sigma": range(10, 100)}, "the limit is 20"),
        (niches, {"um_per_unit": 0}, "um_per_unit"),
        (niches, {"key": "a/b"}, "cannot be saved"),
        (niches, {"key": "truth"}, "something else"),
        (niches, {"merge": {"a": ["type_0"], "b": ["type_0"]}}, "in both"),
        (niches, {"merge": {"type_2": ["type_0", "type_1"]}}, "reuses the name"),
        (niches, {"coordinate_system": "global"}, "SpatialData"),
        (fit, {"sigma": 50}, "bandwidths (30)"),
        (fit, {"genes": []}, "is empty"),
        (fit, {"block_size": 0}, "block_size"),
        (fit, {"condition": None, "reference": "control"}, "needs `condition`"),
        (fit, {"condition": "slide"}, "`reference=`"),
        (fit, {"condition": "area"}, "varies within a section"),
        (fit, {"min_cells": 10_000}, "No index type can be fitted"),
        (fit, {"min_samples": 9}, "has 8 patients"),
        (fit, {"key": "other"}, "there are 'spide'"),
        (spide.tl.test, {}, "tl.fit"),
    ],
)
def test_wrong_arguments(adata, refuses, step, arguments, word):
    refuses(step, niches(adata), word, **arguments)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_gene_names(adata, refuses):
    adata.var_names = ["gene_1", *adata.var_names[1:]]
    refuses(fit, niches(adata), "'gene_1'", "var_names_make_unique")


def test_nan_coordinates(adata, refuses):
    adata.obsm["spatial"][[3, 9], 1] = np.nan
    refuses(niches, adata, "2 cells have NaN")


def test_a_third_coordinate_that_varies(adata, clean, refuses):
    xy, z = adata.obsm["spatial"], np.arange(adata.n_obs) % 2
    adata.obsm["spatial"] = np.column_stack([xy, 50 * z])
    refuses(niches, adata, "third coordinate varies by 50 µm", "library_key")
    adata.obsm["spatial"] = np.column_stack([xy, 5 * z + 100 * adata.obs["section"].cat.codes.astype(int)])
    np.testing.assert_array_equal(spide.get.niches(niches(adata)), spide.get.niches(clean))


@pytest.mark.parametrize("sigma", [30, (10, 30, 50, 70)])
@pytest.mark.parametrize(("um_per_unit", "word"), [(1000, "mm"), (0.12, "pixels"), (0.19, "pixels")])
def test_coordinates_in_other_units(adata, refuses, um_per_unit, word, sigma):
    adata.obsm["spatial"] /= um_per_unit
    message = refuses(niches, adata, f"in {word}", "um_per_unit", "at sigma=30", "neighbours", sigma=sigma)
    spacing = float(re.search(r"spacing is (\S+)", message)[1])
    assert spacing * um_per_unit == pytest.approx(6.1, rel=0.1)


def test_one_stray_coordinate(adata, refuses):
    adata.obsm["spatial"][0] = 1e9
    refuses(niches, adata, "'P00-1'", "stray coordinates")


def test_cell_ids_as_labels(adata, refuses):
    adata.obs["id"] = adata.obs_names
    refuses(niches, adata, "the limit is 500", "cluster_key", cluster_key="id")
    refuses(niches, adata, "No section has two cells", library_key="id")
    refuses(fit, niches(adata), "the limit is 2,000", "sample_key", sample_key="id")
    refuses(fit, adata, "the limit is 500", within="id")
    refuses(fit, adata, "the limit is 60", "'id'", covariates=["area", "id"])
    refuses(fit, adata, "2,000", condition="id", reference="cell_0")


@pytest.mark.filterwarnings("ignore:Separate islands")
@pytest.mark.parametrize("library_key", ["slide", None])
def test_a_section_that_holds_several_patients(adata, refuses, library_key):
    refuses(fit, niches(adata, library_key=library_key), "patients of 'patient'", "not the slide")


def test_spatial_blocks_as_replicates_of_a_condition(adata, refuses):
    adata.obs["block"] = adata.obs["section"].astype(str) + (adata.obsm["spatial"][:, 0] // 100).astype(str)
    refuses(fit, niches(adata), "spatial blocks", "the same over each section", sample_key="block")


def test_one_patient_per_arm(refuses):
    adata = niches(simulate(n_samples=2, n_sections=3))
    refuses(fit, adata, "has 2 patients", "replicates")
    refuses(fit, adata, "one patient", "at least two", min_samples=2)


def test_one_patient_in_one_arm(adata, refuses):
    adata.obs["condition"] = np.where(adata.obs["patient"] == "P00", "treated", "control")
    refuses(fit, niches(adata), "'treated'", "one patient")
    adata.obs["condition"] = "control"
    refuses(fit, adata, "one level only")


def test_a_confounded_covariate(adata, refuses):
    adata.obs["batch"] = adata.obs["patient"].cat.codes // 2
    refuses(
        fit,
        niches(adata),
        "covariate 'batch' is confounded with the condition 'condition'",
        covariates=["age", "batch"],
    )
    refuses(fit, adata, "degrees of freedom", condition=None, covariates="patient")


def test_a_condition_that_could_be_groups_or_amounts(adata, refuses):
    adata.obs["dose"] = adata.obs["patient"].cat.codes % 3
    refuses(fit, niches(adata), "reference=", "astype(float)", condition="dose")


def relabelled(adata):
    adata.obs["cell_type"] = adata.obs["cell_type"].to_numpy()[::-1]
    return adata


def moved(adata):
    adata.obsm["spatial"] = adata.obsm["spatial"] * 2
    return adata


CHANGES = {
    "subset": lambda adata: adata[adata.obs["cell_type"] != "type_2"].copy(),
    "relabelled": relabelled,
    "moved": moved,
    "concat": lambda adata: ad.concat([adata, adata], index_unique="-", uns_merge="first"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_niches_and_fits_of_other_cells(clean, refuses, change):
    changed = change(clean.copy())
    for step in (fit, spide.tl.test, spide.get.niches):
        refuses(step, changed, "other cells", "Run `tl.niches` again")
    refuses(spide.get.slopes, changed, "other cells", gene="gene_1", index="type_0", niche="type_1")
    for read in (spide.get.results, spide.get.summary, spide.get.excluded, spide.get.lambda_by_celltype):
        assert read(changed).equals(read(clean))


def test_niches_whose_record_concat_dropped(clean, refuses):
    refuses(fit, ad.concat([clean, clean], index_unique="-"), "`concat`", "tl.niches")


def test_a_fit_of_other_patients_or_counts(clean, refuses):
    triplet = {"gene": "gene_1", "index": "type_0", "niche": "type_1"}
    refuses(spide.get.slopes, clean[:, 1:].copy(), "counts or genes have changed", **triplet)
    changed = clean.copy()
    changed.obs["condition"] = changed.obs["patient"].cat.codes % 2
    refuses(spide.get.slopes, changed, "Run `tl.fit` again", **triplet)


def test_an_interrupt_leaves_the_object_as_it_was(clean, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    adata = clean.copy()
    monkeypatch.setattr(driver, "estimate_genes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(adata, leakage=False)
    assert spide.get.results(adata).equals(spide.get.results(clean))


def test_counts_that_are_in_raw_or_nowhere(adata, clean, refuses):
    adata.raw, adata.X = adata.copy(), adata.X.log1p()
    refuses(fit, niches(adata), "adata.raw.to_adata()")
    assert_same_results(analyse(adata.raw.to_adata()), clean)
    del adata.raw
    refuses(fit, adata, "original files", "measure='intensity'", "two_stage")


@pytest.mark.parametrize(
    ("column", "step"), [("cell_type", niches), ("section", niches), ("patient", fit), ("condition", fit)]
)
@pytest.mark.parametrize("misspell", [str.swapcase, "{} ".format])
def test_labels_that_differ_by_case_or_a_space(adata, refuses, column, step, misspell):
    label = niches(adata).obs[column].iloc[0]
    adata.obs[column] = [misspell(label), *adata.obs[column][1:]]
    refuses(step, adata, repr(label), repr(misspell(label)), "only by case or spaces")


@pytest.mark.parametrize("label", ["None", "NA"])
def test_labels_that_could_be_missing_values(adata, refuses, label):
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories({"control": label})
    refuses(fit, niches(adata), repr(label), "missing value")
    assert set(spide.get.results(analyse(adata, reference=label))["contrast"]) == {f"treated - {label}"}
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type_2": label})
    refuses(niches, adata, repr(label), "missing value")


def test_designs_that_can_test_nothing(refuses):
    adata = niches(simulate(n_samples=12, n_cells=100))
    adata.obs["slide"] = np.array(list("AAAABBBBCCCC"))[adata.obs["patient"].cat.codes]
    refuses(fit, adata, "can test nothing", "Once 'slide' is adjusted for", covariates="slide")
    refuses(fit, niches(simulate(n_samples=4)), "can test nothing", "three patients per arm")
    refuses(fit, niches(simulate(n_samples=3)), "can test nothing", "four patients", condition=None, min_samples=3)
