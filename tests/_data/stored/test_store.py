from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from helpers import analyse, assert_same_results, fit, niches
from stored.make import first_rows

import spide_scverse as spide
from spide_scverse._data.stored.schema import SCHEMA, decode, encode
from spide_scverse._data.stored.store import FORMAT_VERSION

STORED = Path(__file__).parents[2] / "stored"
LABELS = {"type_0": "NK/T", "type_1": "CD8+ T\\x", "type_2": "γδ T $"}
ARMS = {"control": "anti-PD1/CTLA4 ~ (a)", "treated": "I(1) + `b`"}


def through_h5ad(adata, path):
    adata.write_h5ad(path)
    return ad.read_h5ad(path)


def through_zarr(adata, path):
    adata.write_zarr(path)
    return ad.read_zarr(path)


def through_spatialdata(adata, path):
    sd.SpatialData(tables={"table": sd.models.TableModel.parse(adata)}).write(path)
    return sd.read_zarr(path)["table"]


@pytest.mark.parametrize("reload", [through_h5ad, through_zarr, through_spatialdata])
def test_saved_after_each_step_with_awkward_labels(adata, clean, reload, tmp_path):
    adata.obs["cell_type"] = adata.obs["cell_type"].map(LABELS).astype(str)
    adata.obs["condition"] = adata.obs["condition"].map(ARMS).astype(str)
    adata = reload(niches(adata), tmp_path / "niches")
    adata = reload(fit(adata, reference=ARMS["control"]), tmp_path / "fit")
    spide.tl.test(adata)
    loaded = reload(adata, tmp_path / "test")
    assert_same_results(loaded, clean, rename=LABELS | {"treated - control": " - ".join(reversed(ARMS.values()))})
    readers = [
        spide.get.results,
        spide.get.niches,
        spide.get.lambda_by_celltype,
        spide.get.excluded,
        spide.get.summary,
        lambda of: spide.get.results(of, sigma=30),
        lambda of: spide.get.slopes(of, gene="gene_1", index="NK/T", niche="γδ T $"),
    ]
    for read in readers:
        assert read(loaded).to_csv() == read(adata).to_csv()


@pytest.mark.parametrize("reload", [through_h5ad, through_zarr])
def test_a_fit_with_no_condition_and_nothing_tested_is_saved(adata, reload, tmp_path):
    spide.tl.test(fit(niches(adata), condition=None), min_samples=9)
    loaded = reload(adata, tmp_path / "saved")
    assert spide.get.results(loaded).empty
    spide.tl.test(loaded)
    assert len(spide.get.results(loaded)) > 200


def test_running_a_step_again_drops_what_depended_on_it(clean):
    adata = fit(clean.copy())
    with pytest.raises(ValueError, match=r"tl\.test"):
        spide.get.results(adata)
    niches(adata, sigma=12.5)
    assert set(adata.obsm) == {"spatial", "spide_position", "spide_niche_12.5"}
    with pytest.raises(ValueError, match=r"tl\.fit"):
        spide.tl.test(adata)


def test_analyses_sit_side_by_side(clean):
    adata = fit(niches(clean.copy(), key="wide", sigma=60), key="wide", condition=None)
    spide.tl.test(adata, key="wide")
    assert set(spide.get.results(adata, key="wide")["sigma"]) == {60}
    pd.testing.assert_frame_equal(spide.get.results(adata), spide.get.results(clean))


def test_a_newer_format_is_refused(adata):
    analyse(adata).uns["spide"]["format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade"):
        spide.get.results(adata)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_opens_whole(version):
    path = STORED / f"format_{version}.h5ad"
    adata = ad.read_h5ad(path)
    expected = pd.read_csv(path.with_suffix(".csv"), dtype=str, keep_default_na=False)
    found = first_rows(adata).reset_index(names="table")
    assert set(expected.itertuples(index=False)) <= set(found.itertuples(index=False))
    assert len(spide.get.summary(adata)) == 4 and len(spide.get.results(adata, sigma=30)) > 10
    before = first_rows(adata)
    spide.tl.regions(adata, groupby="subtype", library_key="section", size_key="area", progress=False)
    assert adata.uns["spide"]["format_version"] == FORMAT_VERSION
    pd.testing.assert_frame_equal(first_rows(adata).drop("regions"), before.drop("regions"))


def test_the_present_format_is_tested_again_with_the_same_results():
    adata = ad.read_h5ad(STORED / f"format_{FORMAT_VERSION}.h5ad")
    before = {test: spide.get.results(adata, test=test) for test in ("condition", "pooled", "celltype", "overall")}
    best = before["pooled"].iloc[0]
    assert len(spide.get.slopes(adata, gene=best["gene"], index=best["index_type"], niche=best["niche_type"])) >= 4
    spide.tl.test(adata)
    for test, table in before.items():
        expected = table.drop(columns="empirical_fdp", errors="ignore")
        pd.testing.assert_frame_equal(spide.get.results(adata, test=test), expected, rtol=1e-9)


def test_the_second_format_carries_on():
    adata = ad.read_h5ad(STORED / "format_2.h5ad")
    before = {test: spide.get.results(adata, test=test) for test in ("condition", "gene_sets")}
    spide.tl.test(adata)
    spide.tl.gene_sets(adata, net={"a/b": adata.var_names[:4]}, min_genes=2, progress=False)
    for test, table in before.items():
        np.testing.assert_allclose(spide.get.results(adata, test=test)["stat"], table["stat"], atol=0.02)


def test_steps_that_need_the_first_formats_model_ask_for_a_refit():
    adata = ad.read_h5ad(STORED / "format_1.h5ad")
    best = spide.get.results(adata).iloc[0]
    steps = [
        spide.tl.test,
        spide.tl.calibrate,
        partial(spide.tl.gene_sets, net={"a": adata.var_names[:5]}),
        partial(spide.get.slopes, gene=best["gene"], index=best["index_type"], niche=best["niche_type"]),
    ]
    for step in steps:
        with pytest.raises(ValueError, match=r"needs `tl\.fit`"):
            step(adata)
    adata = ad.read_h5ad(STORED / "format_1_text.h5ad")
    spide.tl.test(fit(adata))
    assert "leaked_share" in spide.get.results(adata)


def test_the_schema_is_that_of_the_present_formats_file(clean):
    def names(entry):
        return {name: names(value) if isinstance(value, dict) else None for name, value in entry.items()}

    stored = ad.read_h5ad(STORED / f"format_{FORMAT_VERSION}.h5ad").uns["spide"]
    assert all(names(clean.uns["spide"][step]) == names(stored[step]) for step in ("niches", "fit", "test"))
    for kind, listed in SCHEMA.items():
        assert {field.name for field in fields(kind)} - set(listed.split()) <= {"niches"}


def test_a_field_can_be_added_or_renamed_without_a_migration(monkeypatch):
    @dataclass
    class Record:
        renamed: list[int]
        added: str = "default"

    monkeypatch.setitem(SCHEMA, Record, "old=renamed added")
    assert decode(Record, {"old": np.array([1, 2]), "dropped": 0}) == Record([1, 2])
    assert encode(Record([1])) == {"old": [1], "added": "default"}


@pytest.mark.parametrize("reload", [through_zarr, through_spatialdata])
def test_every_step_survives_other_stores(reload, tmp_path):
    adata = ad.read_h5ad(STORED / f"format_{FORMAT_VERSION}.h5ad")
    pd.testing.assert_frame_equal(first_rows(reload(adata.copy(), tmp_path / "store")), first_rows(adata))
