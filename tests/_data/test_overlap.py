"""Coordinates of separate fields of view or sections, or in different units, under one name."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import niches, shared_file, simulate


def with_own_origins(adata):
    xy = pd.DataFrame(adata.obsm["spatial"], adata.obs_names)
    adata.obsm["spatial"] = (xy - xy.groupby(adata.obs["section"], observed=True).transform("min")).to_numpy(copy=True)
    return adata


def folded(adata, n):
    """Cut into n fields of view side by side, each with coordinates of its own."""
    xy = with_own_origins(adata).obsm["spatial"]
    width = pd.Series(xy[:, 0]).groupby(adata.obs["section"].to_numpy()).transform("max") / n + 1e-6
    adata.obs["tile"], xy[:, 0] = (xy[:, 0] // width).astype(int).to_numpy(), xy[:, 0] % width
    return adata


def test_a_column_of_any_name_that_explains_the_overlap():
    adata = with_own_origins(simulate(n_sections=2, n_cells=1000))
    with pytest.raises(ValueError, match=r"obs\['section'\] lie over each other.*library_key"):
        niches(adata, library_key="patient")


def test_fields_of_view_with_no_column():
    adata = folded(simulate(n_cells=1500), 2)
    adata = adata[np.argsort(adata.obs.pop("tile").to_numpy(), kind="stable")].copy()
    with pytest.raises(ValueError, match="rows of the table lie over each other"):
        niches(adata)
    adata = folded(simulate(), 4)
    del adata.obs["tile"]
    with pytest.raises(ValueError, match=r"closer than cells can lie.*lie over each other"):
        niches(adata)


@pytest.mark.parametrize("n", [2, 30])
def test_real_cells_that_sit_on_top_of_each_other(n):
    adata = ad.read_h5ad(shared_file("data/mibi_breast_20patients.h5ad"))
    adata.obsm["spatial"] = np.array(adata.obsm["spatial"], float)
    with pytest.raises(ValueError, match=r"obs\['tile'\] lie over each other"):
        niches(folded(adata, n))


def test_labels_that_only_mingle_pass():
    adata, rng = simulate(n_cells=2000), np.random.default_rng(0)
    types = adata.obs["cell_type"].cat.codes
    adata.obs = adata.obs.assign(
        phase=rng.integers(3, size=adata.n_obs),
        lineage=types > 0,
        cluster=np.where(rng.random(adata.n_obs) < 0.6, types, rng.integers(6, size=adata.n_obs)),
        n_genes=adata.X.getnnz(1),
    )
    assert "spide" in niches(adata[np.argsort(types.to_numpy(), kind="stable")].copy()).uns


@pytest.mark.parametrize("um_per_pixel", [0.2125, 0.377])
def test_some_sections_in_pixels(um_per_pixel):
    adata = simulate(n_samples=12)
    adata.obsm["spatial"][adata.obs["section"].cat.codes < 5] /= um_per_pixel
    with pytest.raises(ValueError, match=r"'P00-1', 'P01-1', 'P02-1', 'P03-1', 'P04-1' as in.*different units"):
        niches(adata)


def test_microns_taken_for_pixels(adata):
    with pytest.raises(ValueError, match=r"spacing is 1.3 µm.*um_per_unit"):
        niches(adata, um_per_unit=0.2125)


def test_small_bins_on_a_lattice_pass(adata):
    number = adata.obs.groupby("section", observed=True).cumcount().to_numpy()
    adata.obsm["spatial"] = 2.0 * np.column_stack(np.divmod(number, 20))
    assert "spide" in niches(adata, sigma=10).uns
