"""What is stored means the same, whatever happens to the object afterwards."""

import json
import tempfile
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import analyse, niches, simulate
from hypothesis import example, given, settings
from hypothesis import strategies as st

import spide_scverse as spide
from spide_scverse._data.stored import store

TRIPLET = {"gene": "gene_1", "index": "type_0", "niche": "type_1"}
NET = {"some": [f"gene_{number}" for number in range(8)]}
LABELS = ["cell_type", "patient", "section", "condition", "slide"]


def plain(**arguments):
    """With plain text whose lexical and natural orders differ."""
    adata = simulate(n_samples=12, n_cells=150, n_genes=24, leakage=0.1, **arguments)
    obs = adata.obs
    adata.obs = obs.astype(dict.fromkeys(LABELS, str)).assign(
        patient="P" + (obs["patient"].cat.codes + 1).astype(str),
        section="S" + (obs["section"].cat.codes + 1).astype(str),
        condition=np.array(["Day2", "Day10", "Day30"])[obs["condition"].cat.codes],
    )
    return adata


def saved(adata, folder):
    path = Path(tempfile.mkdtemp(dir=folder)) / "saved.h5ad"
    adata.write_h5ad(path)
    return ad.read_h5ad(path)


def categories_reversed(adata, _):
    for name in LABELS:
        values = adata.obs[name].astype("category")
        adata.obs[name] = values.cat.reorder_categories(values.cat.categories[::-1])
    return adata


def as_text(adata, _):
    adata.obs = adata.obs.astype(dict.fromkeys(LABELS, str))
    return adata


def shuffled(adata, _):
    rng = np.random.default_rng(0)
    return adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)].copy()


def unchanged(adata, _):
    return adata


def steps(reference):
    design = {"sample_key": "patient", "condition": "condition", "reference": reference, "progress": False}
    return [
        niches,
        lambda adata: spide.tl.fit(adata, **design),
        spide.tl.test,
        lambda adata: spide.tl.gene_sets(adata, net=NET, progress=False),
        lambda adata: spide.tl.calibrate(adata, null="labels", n=2, rng=0, progress=False),
        lambda adata: spide.tl.calibrate(adata, null="free", n=1, rng=0, progress=False),
        lambda adata: spide.tl.composition(adata, **design),
        lambda adata: spide.tl.regions(adata, groupby="subtype", library_key="section", n_blocks=2, progress=False),
    ]


def tables(adata):
    found = [spide.get.results(adata, test=test) for test in ("condition", "gene_sets", "composition", "regions")]
    found += [spide.get.slopes(adata, **TRIPLET), spide.get.calibration(adata)]
    keys = [table.select_dtypes(["category", object]).columns.tolist() for table in found]
    return [
        table.astype(dict.fromkeys(names, str)).sort_values(names, ignore_index=True)
        for table, names in zip(found, keys, strict=True)
    ]


def assert_same_tables(found, expected):
    for one, other in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(one, other, rtol=0.01, atol=1e-3)


@pytest.fixture(scope="module")
def never_saved():
    adata = plain()
    for step in steps(None):
        step(adata)
    return tables(adata)


@settings(max_examples=6)
@given(st.lists(st.sampled_from([unchanged, saved, categories_reversed, as_text, shuffled]), min_size=8, max_size=8))
@example([saved] * 8)
@example([unchanged, categories_reversed, *[unchanged] * 6])
def test_any_change_between_any_steps(never_saved, changes):
    # The order of its categories is how a user chooses a new fit's default reference.
    adata, reference = plain(), "Day2" if categories_reversed in changes[:1] else None
    with tempfile.TemporaryDirectory() as folder:
        for number, change in enumerate(changes):
            steps(reference if number < 2 else "Day2")[number](adata)
            adata = change(adata, folder)
    assert_same_tables(tables(adata), never_saved)


def test_the_default_reference_of_plain_text_survives_saving(tmp_path):
    for adata in (plain(), saved(plain(), tmp_path)):
        assert set(spide.get.results(analyse(adata))["contrast"]) == {"Day10 - Day2"}
        assert json.loads(adata.uns["spide"]["fit"]["info"])["settings"]["reference"] == "Day2"


@pytest.mark.parametrize(
    ("design", "arguments"), [("three_groups", {"reference": "Day10"}), ("paired_groups", {"interaction": "group"})]
)
def test_several_contrasts_and_groups_keep_their_meaning(design, arguments):
    adata = analyse(plain(design=design), **arguments)
    contrast = spide.get.results(adata)["contrast"].cat.categories[-1]
    expected = spide.get.slopes(adata, **TRIPLET, contrast=contrast)
    if "group" in adata.obs:
        adata.obs["group"] = adata.obs["group"].cat.reorder_categories(["treated", "control"])
    found = spide.get.slopes(categories_reversed(adata, None), **TRIPLET, contrast=contrast)
    pd.testing.assert_frame_equal(found, expected)


def test_format_1_patients_keep_their_own_cells_and_arms():
    """The file was fitted with plain text, P1 to P12 and Day2 against Day10, and its slopes taken before saving."""
    stored = Path(__file__).parents[2] / "stored"
    adata, expected = ad.read_h5ad(stored / "format_1_text.h5ad"), pd.read_csv(stored / "format_1_text.csv")
    record = store.read_fit(adata, "spide")
    found = record.units.assign(n_cells=record.index.n_cells[0], is_reference=record.arms[1, 0]).merge(
        expected, on="sample"
    )
    assert len(found) >= 10 and (found["n_cells_x"] == found["n_cells_y"]).all()
    assert (found["is_reference"] == (found["condition_y"] == "Day10")).all()
    assert store.read_fit_info(adata, "spide").settings.reference == "Day10"


@pytest.mark.parametrize("names", [{"gene_3": "CD8A"}, {"gene_3": "gene_4", "gene_4": "gene_3"}])
def test_genes_renamed_after_the_fit_are_named(clean, names):
    adata = clean.copy()
    adata.var_names = [names.get(name, name) for name in adata.var_names]
    with pytest.raises(ValueError, match=r"'gene_3'.* renamed"):
        spide.tl.calibrate(adata, n=1)
    with pytest.raises(ValueError, match=r"'gene_3'.* renamed"):
        spide.get.slopes(adata, **TRIPLET | {"gene": "gene_3"})
    pd.testing.assert_frame_equal(spide.get.slopes(adata, **TRIPLET), spide.get.slopes(clean, **TRIPLET))


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_a_saved_analysis_opens_lazily(clean, suffix, tmp_path):
    adata, path = clean.copy(), tmp_path / f"saved.{suffix}"
    spide.tl.gene_sets(adata, net=NET, progress=False)
    adata.uns["condition_colors"] = np.array(["#111111", "#222222"])
    getattr(adata, f"write_{suffix}")(path)
    lazy = ad.experimental.read_lazy(path)
    readers = [
        spide.get.results,
        spide.get.summary,
        lambda of: spide.get.excluded(of, test="gene_sets"),
        lambda of: spide.get.results(of, test="gene_sets"),
        lambda of: spide.get.slopes(of, **TRIPLET),
    ]
    for read in readers:
        assert read(lazy).to_csv() == read(adata).to_csv()
    assert spide.pl.slopes(lazy, **TRIPLET).get_legend().get_lines()[0].get_color() == "#111111"
    spide.tl.test(lazy)
    assert spide.get.results(lazy).to_csv() == spide.get.results(adata).to_csv()


def test_regions_store_what_repeats_them(adata):
    spide.tl.regions(adata, groupby="subtype", library_key="section", rng=None, min_counts=30, progress=False)
    expected, arguments = spide.get.results(adata), json.loads(adata.uns["spide"]["regions"]["arguments"])
    assert arguments["reference"] == adata.obs["subtype"].cat.categories[0] and arguments["min_counts"] == 30
    spide.tl.regions(adata, **arguments, progress=False)
    pd.testing.assert_frame_equal(spide.get.results(adata), expected)
