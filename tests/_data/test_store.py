from pathlib import Path

import anndata as ad
import pandas as pd
import pytest
import spatialdata as sd
from helpers import analyse, assert_same_results, fit, niches
from stored.make import first_rows

import spide_scverse as spide
from spide_scverse._data.stored.store import FORMAT_VERSION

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
    path = Path(__file__).parents[1] / "stored" / f"format_{version}.h5ad"
    adata = ad.read_h5ad(path)
    expected = pd.read_csv(path.with_suffix(".csv"), dtype=str, keep_default_na=False)
    found = first_rows(adata).reset_index(names="table")
    assert set(expected.itertuples(index=False)) <= set(found.itertuples(index=False))
    tests = ("condition", "pooled", "celltype", "overall")
    before = {test: spide.get.results(adata, test=test) for test in tests}
    best = before["pooled"].iloc[0]
    assert len(spide.get.slopes(adata, gene=best["gene"], index=best["index_type"], niche=best["niche_type"])) >= 4
    spide.tl.test(adata)
    assert adata.uns["spide"]["format_version"] == FORMAT_VERSION
    for test in tests:
        pd.testing.assert_frame_equal(
            spide.get.results(adata, test=test), before[test].drop(columns="empirical_fdp", errors="ignore"), rtol=1e-9
        )


@pytest.mark.parametrize("reload", [through_zarr, through_spatialdata])
def test_every_step_survives_other_stores(reload, tmp_path):
    adata = ad.read_h5ad(Path(__file__).parents[1] / "stored" / f"format_{FORMAT_VERSION}.h5ad")
    pd.testing.assert_frame_equal(first_rows(reload(adata.copy(), tmp_path / "store")), first_rows(adata))
