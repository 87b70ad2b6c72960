"""Input as users have it gives the result of the clean input."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import analyse, assert_same_results, fit, niches, simulate
from scipy import sparse

import spide_scverse as spide
from spide_scverse._cells.survey import depths_and_detection, libraries_and_totals
from spide_scverse._data import counts
from spide_scverse._data.checks.raw_counts import checked_counts
from spide_scverse._data.features import is_control_probe
from spide_scverse._fit import plan
from spide_scverse._run import scheduler


def with_stored_zeros_and_duplicates(matrix):
    half = matrix.data // 2
    data = np.column_stack([half, matrix.data - half]).ravel()
    return sparse.csr_matrix((data, matrix.indices.repeat(2), 2 * matrix.indptr), matrix.shape)


FORMATS = {
    "csc": sparse.csc_matrix,
    "csr_array": sparse.csr_array,
    "dense": lambda matrix: matrix.toarray(),
    "dense, Fortran order": lambda matrix: np.asfortranarray(matrix.toarray()),
    "float32": lambda matrix: matrix.astype(np.float32),
    "uint16": lambda matrix: matrix.astype(np.uint16),
    "not canonical": with_stored_zeros_and_duplicates,
    "dask, dense": lambda matrix: da.from_array(matrix.toarray(), (700, 15)),
    "dask, sparse": lambda matrix: da.from_array(matrix, (700, -1), asarray=False),
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(counts, "CHUNK_ELEMENTS", 20_000)
    monkeypatch.setattr(counts, "HELD_ELEMENTS", 20_000)


@pytest.mark.parametrize("convert", FORMATS.values(), ids=FORMATS)
def test_count_formats(adata, clean, convert, small_chunks, monkeypatch):
    monkeypatch.setattr(counts, "MAX_HELD_BYTES", 0)
    adata.X = convert(adata.X)
    assert_same_results(analyse(adata), clean)


@pytest.mark.parametrize("largest", [255, 256, 2**15 - 1, 2**15])
def test_counts_survive_the_narrow_type_they_are_read_in(largest):
    counts = np.array([[0, 1, largest], [largest, 2, 0]], np.float32)
    reader, cells = checked_counts(ad.AnnData(counts), None, 1)[0], np.array([1, 0])
    assert torch.from_numpy(reader.read(cells, np.arange(3))).tolist() == counts[cells].tolist()


def test_counts_that_are_held_dense_read_and_add_up_as_sparse_ones(small_chunks):
    rng = np.random.default_rng(0)
    values, group, weights = rng.poisson(0.5, (3000, 30)), rng.integers(-1, 4, 3000), rng.random((4, 30))
    reader, is_gene = checked_counts(ad.AnnData(sparse.csr_array(values)), None, 1)[0], np.arange(30) > 0
    cells, genes, in_group = np.array([0, 2, 1, 3]), np.array([1, 5, 6]), group == np.arange(4)[:, None]
    assert isinstance(reader.held(), counts.HeldCounts)
    for source in (reader, reader.held()):
        np.testing.assert_array_equal(source.read(cells, genes), values[cells][:, genes])
        library, totals, _ = libraries_and_totals(source, is_gene, group, 4, group)
        np.testing.assert_array_equal(library, values @ is_gene)
        np.testing.assert_array_equal(totals, in_group @ values * is_gene)
        depth, totals, n_detected = depths_and_detection(source, group, weights)
        np.testing.assert_allclose(depth, (values * weights[group]).sum(1) * (group >= 0))
        np.testing.assert_array_equal([totals, n_detected], [in_group @ values, in_group @ np.sign(values)])


def test_a_fit_of_normalised_doubles_is_taken_up_again(adata):
    adata.X = adata.X.astype(float).log1p()
    row = spide.get.results(analyse(adata, method="two_stage")).iloc[0]
    slopes = spide.get.slopes(adata, gene=row.gene, index=row.index_type, niche=row.niche_type)
    assert len(slopes) == adata.obs["patient"].nunique()


def test_counts_in_a_layer(adata, clean):
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    assert_same_results(analyse(adata, layer="counts"), clean)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_matrix, FORMATS["dense"]])
def test_counts_backed_on_disk(adata, clean, convert, tmp_path, small_chunks):
    adata.X = convert(adata.X)
    adata.write_h5ad(tmp_path / "cohort.h5ad")
    backed = ad.read_h5ad(tmp_path / "cohort.h5ad", backed="r")
    assert_same_results(analyse(backed), clean)
    assert backed.isbacked
    with pytest.raises(ValueError, match="to_memory"):
        niches(backed[:2000])


def test_a_lazy_zarr_store(adata, clean, tmp_path):
    adata.write_zarr(tmp_path / "cohort.zarr")
    lazy = analyse(ad.experimental.read_lazy(tmp_path / "cohort.zarr"))
    assert_same_results(lazy, clean)
    assert isinstance(lazy.X, da.Array)
    np.testing.assert_array_equal(spide.get.niches(lazy), spide.get.niches(clean))


def test_large_counts_are_never_dense_whole(adata, monkeypatch):
    sizes, toarray, read = [], sparse.csr_array.toarray, counts.CountReader.read

    def noted(arrays):
        sizes.append(sum(array.size for array in arrays))
        return arrays

    monkeypatch.setattr(sparse.csr_array, "toarray", lambda self: noted([toarray(self)])[0])
    monkeypatch.setattr(counts.CountReader, "read", lambda *arguments: noted(read(*arguments)))
    monkeypatch.setattr(counts, "CHUNK_ELEMENTS", 20_000)
    monkeypatch.setattr(plan, "PILOT_GENES", 8)
    monkeypatch.setattr(scheduler, "BYTES_PER_READ", 10_000)
    monkeypatch.setattr(counts, "MAX_HELD_BYTES", 5_000)
    analyse(adata, block_size=8, leakage=False)
    assert len(sizes) > 10 and max(sizes) < adata.n_obs * adata.n_vars / 4


def test_cells_and_genes_in_any_order(adata, clean):
    rng = np.random.default_rng(0)
    assert_same_results(analyse(adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)].copy()), clean)


def test_cells_reordered_between_steps(adata, clean):
    shuffled = fit(niches(adata)[::-1].copy())[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    spide.tl.test(shuffled)
    assert_same_results(shuffled, clean)


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_a_view_leaves_its_parent_alone(adata, clean):
    assert_same_results(analyse(adata[:]), clean)
    assert "spide" not in adata.uns and list(adata.obsm) == ["spatial"]
    assert "fit" in fit(niches(adata)[:]).uns["spide"]
    assert "fit" not in adata.uns["spide"]


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_duplicate_cell_names(adata, clean):
    adata.obs_names = adata.obs.groupby("section", observed=True).cumcount().astype(str).to_numpy()
    assert_same_results(analyse(adata), clean)


COORDINATES = {
    "a DataFrame": lambda xy, index: pd.DataFrame(xy, index, ["x", "y"]),
    "a constant third column": lambda xy, _: np.column_stack([xy, np.full(len(xy), 7)]),
    "far from the origin": lambda xy, _: xy + np.array([3e7, -5e7]),
}


@pytest.mark.parametrize("convert", COORDINATES.values(), ids=COORDINATES)
def test_coordinates(adata, clean, convert):
    adata.obsm["spatial"] = convert(adata.obsm["spatial"], adata.obs_names)
    assert_same_results(analyse(adata), clean)


def test_integer_coordinates(adata):
    adata.obsm["spatial"] = adata.obsm["spatial"].round()
    whole = adata.copy()
    whole.obsm["spatial"] = whole.obsm["spatial"].astype(np.uint16)
    assert_same_results(analyse(whole), analyse(adata))


def test_coordinates_in_pixels(adata, clean):
    adata.obsm["spatial"] /= 0.2125
    assert_same_results(analyse(adata, {"um_per_unit": 0.2125}), clean)


def test_labels_as_strings(adata, clean):
    adata.obs = adata.obs.astype(dict.fromkeys(["cell_type", "patient", "section", "condition"], str))
    assert_same_results(analyse(adata), clean)


def test_labels_as_integers(adata, clean):
    for name in ("cell_type", "patient", "section"):
        adata.obs[name] = adata.obs[name].cat.codes.astype(int)
    assert_same_results(analyse(adata, index=[0, 1, 2]), clean, rename={f"type_{k}": str(k) for k in range(3)})


def test_unused_and_reordered_levels(adata, clean):
    for name in ("cell_type", "patient", "section", "condition"):
        adata.obs[name] = adata.obs[name].cat.set_categories(["unused", *adata.obs[name].cat.categories[::-1]])
    assert_same_results(analyse(adata, reference="control"), clean)


@pytest.mark.parametrize(("kind", "contrast"), [(bool, "True - False"), (int, "1 - 0"), (float, "1 - 0")])
def test_a_condition_of_zero_and_one(adata, clean, kind, contrast):
    adata.obs["condition"] = (adata.obs["condition"] == "treated").astype(kind)
    assert_same_results(analyse(adata), clean, rename={"treated - control": contrast})


def test_niches_built_one_section_at_a_time(adata, clean):
    sections = adata.obs.groupby("section", observed=True).indices.values()
    alone = pd.concat([spide.get.niches(niches(adata[rows].copy(), library_key=None)) for rows in sections])
    pd.testing.assert_frame_equal(alone, spide.get.niches(clean))


def test_control_probes_are_not_genes(adata, clean):
    names = ["NegPrb1", "Negative12", "Blank-3", "BLANK_0006", "NegControlProbe_00042", "SystemControl7"]
    probes = ad.AnnData(sparse.csr_matrix(np.random.default_rng(0).poisson(9, (adata.n_obs, 6))), adata.obs[[]])
    probes.var_names = names
    both = ad.concat([probes, adata], axis=1, merge="first")
    assert_same_results(analyse(both), clean)
    assert spide.get.excluded(both).query("reason == 'a control probe'")["name"].tolist() == names
    assert not is_control_probe(["NEGR1", "BLNK", "blanks"]).any()


def test_islands_under_one_name_are_sections():
    adata = simulate(n_sections=2, n_cells=250)
    merged = adata.copy()
    with pytest.warns(UserWarning, match="islands.*'P00'"):
        analyse(merged, {"library_key": "patient"})
    assert_same_results(merged, analyse(adata))
    assert "islands" in repr(spide.get.summary(merged))


def test_pyarrow_columns(adata, clean):
    for name in ("cell_type", "patient", "section", "condition"):
        encoded = pa.array(adata.obs[name].astype(str)).dictionary_encode()
        adata.obs[name] = pd.arrays.ArrowExtensionArray(encoded)
    assert_same_results(analyse(adata), clean)
