"""SpatialData, and tables as the readers of spatialdata-io and squidpy lay them out."""

import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from helpers import analyse, assert_same_results, niches
from scipy import ndimage
from spatialdata.models import Labels2DModel, ShapesModel, TableModel
from spatialdata.transformations import Scale

import spide_scverse as spide
from spide_scverse._data.coordinates import read_positions


def circles(xy, ids, **transformations):
    shapes = ShapesModel.parse(xy, geometry=0, radius=2.0, transformations=transformations)
    shapes.index = ids
    return shapes


def annotating(adata, region, instance):
    adata.obs["region"], adata.obs["instance"] = pd.Categorical(np.broadcast_to(region, adata.n_obs)), instance
    regions = adata.obs["region"].cat.categories.tolist()
    return TableModel.parse(adata, region=regions, region_key="region", instance_key="instance")


def test_centroids_of_shapes_and_labels_in_several_regions(adata, tmp_path):
    in_labels = (adata.obs["patient"] == "P00").to_numpy()
    xy = adata.obsm.pop("spatial")
    pixels = (xy[in_labels] * 4).astype(int)
    assert len(np.unique(pixels, axis=0)) == len(pixels)
    xy[in_labels] = (pixels + 0.5) / 4
    expected = adata.copy()
    expected.obsm["spatial"] = xy

    instance = np.where(in_labels, in_labels.cumsum(), (~in_labels).cumsum())
    image = np.zeros(pixels.max(0)[::-1] + 1, np.int32)
    image[pixels[:, 1], pixels[:, 0]] = instance[in_labels]
    table = annotating(adata, np.where(in_labels, "masks", "cells"), instance)
    sdata = sd.SpatialData(
        labels={
            "masks": Labels2DModel.parse(image, dims=("y", "x"), transformations={"um": Scale([0.25] * 2, ("x", "y"))})
        },
        shapes={"cells": circles(xy[~in_labels] / 2, instance[~in_labels], um=Scale([2, 2], ("x", "y")))},
        tables={"table": table[np.random.default_rng(0).permutation(table.n_obs)].copy()},
    )
    with pytest.raises(ValueError, match=r"coordinate_system=.*'um'"):
        niches(sdata)
    with pytest.raises(ValueError, match="Did you mean 'um'"):
        niches(sdata, coordinate_system="UM")
    analyse(sdata, {"coordinate_system": "um"}).write(tmp_path / "cohort.zarr")
    loaded = sd.read_zarr(tmp_path / "cohort.zarr")
    assert_same_results(loaded, analyse(expected))
    assert len(spide.get.slopes(loaded, gene="gene_1", index="type_0", niche="type_1")) == 8


def test_several_tables_need_a_table_key(adata, clean):
    sdata = sd.SpatialData(tables={"a": TableModel.parse(adata[:10].copy()), "b": TableModel.parse(adata)})
    with pytest.raises(ValueError, match=r"'a', 'b'.*table_key"):
        niches(sdata)
    niches(sdata, table_key="b")
    assert spide.get.niches(sdata, table_key="b").equals(spide.get.niches(clean))


@pytest.mark.parametrize(
    ("um_per_pixel", "convert"),
    [(0.2125, lambda counts: counts.astype(np.float32)), (0.108, lambda counts: counts.toarray())],
    ids=["xenium", "merscope"],
)
def test_microns_in_obsm_and_pixels_in_the_global_system(adata, clean, um_per_pixel, convert):
    xy, ids = adata.obsm["spatial"], [f"aaa{number}-1" for number in range(adata.n_obs)]
    adata.X, adata.obs["fov"] = convert(adata.X), (xy // 150) @ [1, 100]
    adata.obsm["blank"] = pd.DataFrame({"Blank-1": 1}, adata.obs_names)
    shapes = circles(xy, ids, **{"global": Scale([1 / um_per_pixel] * 2, ("x", "y"))})
    sdata = sd.SpatialData(shapes={"cells": shapes}, tables={"table": annotating(adata, "cells", ids)})
    assert_same_results(analyse(sdata), clean)
    with pytest.raises(ValueError, match="um_per_unit"):
        niches(sdata, coordinate_system="global", sigma=(10, 30, 50, 70))
    assert_same_results(analyse(sdata, {"coordinate_system": "global", "um_per_unit": um_per_pixel}), clean)


@pytest.mark.parametrize("global_key", ["global", "spatial_fov"], ids=["spatialdata-io", "squidpy"])
def test_cosmx_pixels_local_to_each_field_of_view(adata, clean, global_key):
    probes = adata[:, :2].copy()
    probes.var_names = ["NegPrb1", "NegPrb2"]
    adata = ad.concat([adata, probes], axis=1, merge="first")
    pixels = adata.obsm["spatial"] / 0.12
    adata.obs["fov"] = pd.Categorical(((pixels // 1200) @ [1, 100]).astype(int).astype(str))
    adata.obsm["spatial"], adata.obsm[global_key] = pixels % 1200, pixels
    with pytest.raises(ValueError, match=f"spatial_key='{global_key}'"):
        niches(adata)
    with pytest.raises(ValueError, match="um_per_unit"):
        niches(adata, spatial_key=global_key)
    assert_same_results(analyse(adata, {"spatial_key": global_key, "um_per_unit": 0.12}), clean)


def test_visium_spots_in_pixels(adata):
    number = adata.obs.groupby("section", observed=True).cumcount().to_numpy()
    row, column = np.divmod(number, 20)
    adata.obsm["spatial"] = (np.column_stack([column + row % 2 / 2, row * 0.866]) * 100 / 0.5).round().astype(int)
    with pytest.raises(ValueError, match="proportions_key"):
        niches(adata, um_per_unit=0.5, sigma=150)
    adata.obsm["weights"] = pd.get_dummies(adata.obs["cell_type"], dtype=float)
    niches(adata, cluster_key=None, proportions_key="weights", um_per_unit=0.5, sigma=None)
    np.testing.assert_allclose(spide.get.niches(adata, sigma=200).sum(axis=1), 100, 1e-5)


def test_samples_joined_by_concatenate(adata, clean):
    samples = {}
    for name, rows in adata.obs.groupby("section", observed=True).indices.items():
        table, ids = adata[rows].copy(), np.arange(len(rows))
        shapes = circles(table.obsm.pop("spatial"), ids, **{"global": Scale([1, 1], ("x", "y"))})
        samples[name] = sd.SpatialData(shapes={"cells": shapes}, tables={"table": annotating(table, "cells", ids)})
    sdata = sd.concatenate(samples, concatenate_tables=True)
    with pytest.raises(ValueError, match=r"there are: 'global'\)"):
        niches(sdata)
    with pytest.raises(ValueError, match=r"Did you mean 'global'\?"):
        niches(sdata, coordinate_system="global-P00-1")
    assert_same_results(analyse(sdata, {"coordinate_system": "global"}, reference="control"), clean)


@pytest.mark.parametrize("scale_factors", [None, [2]])
def test_a_mask_is_never_loaded_whole(scale_factors):
    rows, columns = np.ogrid[:3000, :3000]
    image = ((rows // 150 * 20 + (columns + rows % 7) // 151 + 1) * (rows % 150 < 99)).astype(np.uint16)
    mask = Labels2DModel.parse(image, dims=("y", "x"), chunks=700, scale_factors=scale_factors)
    ids = np.unique(image)[1:]
    table = annotating(ad.AnnData(obs=pd.DataFrame(index=ids.astype(str))), "mask", ids)
    sdata = sd.SpatialData(labels={"mask": mask}, tables={"table": table})
    tracemalloc.start()
    found = read_positions(sdata, table, "spatial", "global")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, np.array(ndimage.center_of_mass(image > 0, image, ids))[:, ::-1] + 0.5)
    assert peak < 2 * image.size
