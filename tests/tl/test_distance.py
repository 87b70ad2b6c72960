import anndata as ad
import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata as sd
from helpers import simulate
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from spatialdata.models import PointsModel, ShapesModel, TableModel
from spatialdata.transformations import Affine, Identity, Scale

import spide_scverse as spide
from spide_scverse._cells.distances import to_shapes

SHELL = np.array([[50, 40], [330, 60], [300, 350], [180, 250], [40, 320]], float)
HOLE = np.array([[120, 110], [220, 120], [170, 200]], float)
PIXEL = 0.2125
TURN = np.array([[0.8, -0.6, 500], [0.6, 0.8, -70], [0, 0, 1]])


def to_segments(xy, corners):
    start, along = corners[:-1], np.diff(corners, axis=0)
    share = (((xy[:, None] - start) * along).sum(-1) / (along**2).sum(-1)).clip(0, 1)
    return np.linalg.norm(xy[:, None] - start - share[..., None] * along, axis=-1).min(1)


def exact(xy, *rings):
    """Inside is where a ray crosses the rings an odd number of times."""
    closed, crossings = [np.vstack([ring, ring[:1]]) for ring in rings], 0
    for ring in closed:
        (x0, y0), (x1, y1), (x, y) = ring[:-1].T, ring[1:].T, xy.T[..., None]
        crossings += (((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))).sum(1)
    return np.min([to_segments(xy, ring) for ring in closed], 0) * (-1) ** crossings


def cells(xy, section="a"):
    obs = pd.DataFrame({"section": section, "instance": range(len(xy))}, index=map(str, range(len(xy))))
    return ad.AnnData(obs=obs, obsm={"spatial": xy})


def polygon(matrix=None):
    rings = (SHELL, HOLE) if matrix is None else (ring @ matrix[:2, :2].T + matrix[:2, 2] for ring in (SHELL, HOLE))
    shell, hole = rings
    return gpd.GeoDataFrame(geometry=[shapely.Polygon(shell, [hole])])


def spatial_data(sections, systems, **others):
    """An element of circles for each section, with these transformations."""
    table = ad.concat([cells(xy, name) for name, xy in sections.items()], index_unique="-")
    table.obs["section"] = table.obs["section"].astype("category")
    shapes = {
        name: ShapesModel.parse(xy, geometry=0, radius=3, transformations=systems(name))
        for name, xy in sections.items()
    }
    table = TableModel.parse(table, region=list(sections), region_key="section", instance_key="instance")
    return sd.SpatialData.init_from_elements(shapes | others | {"table": table})


def measured(data, **arguments):
    spide.tl.distance(data, **{"library_key": "section", "max_distance": 1000} | arguments)
    return (data if isinstance(data, ad.AnnData) else data["table"]).obs["distance"].to_numpy()


@pytest.fixture
def xy():
    return np.random.default_rng(0).uniform(0, 400, (400, 2))


@given(st.integers(0, 1000), st.floats(5, 300))
def test_any_star_with_a_hole(seed, cap):
    rng = np.random.default_rng(seed)
    angle = np.linspace(0, 2 * np.pi, 9)[:-1] + rng.random()
    shell, hole = (np.c_[np.cos(angle), np.sin(angle)] * rng.uniform(*span, (8, 1)) for span in ((60, 150), (10, 40)))
    xy = rng.uniform(-200, 200, (100, 2))
    found = to_shapes(xy, np.array([shapely.Polygon(shell, [hole])]), cap)
    np.testing.assert_allclose(found, exact(xy, shell, hole).clip(-cap, cap), atol=1e-9)


def test_pixels_and_the_cap(xy):
    found = measured(cells(xy / PIXEL), to=polygon(np.eye(3) / PIXEL), um_per_unit=PIXEL, max_distance=25)
    np.testing.assert_allclose(found, exact(xy, SHELL, HOLE).clip(-25, 25), atol=1e-9)


@pytest.mark.parametrize("arguments", [{}, {"coordinate_system": "global", "um_per_unit": PIXEL}])
def test_an_annotation_on_an_aligned_image_of_a_xenium_slide(xy, arguments):
    to_pixels, aligned = Scale([1 / PIXEL] * 2, ("x", "y")), Affine(TURN, ("x", "y"), ("x", "y"))
    drawn = polygon(np.linalg.inv(TURN) @ np.diag([1 / PIXEL, 1 / PIXEL, 1]))
    tumour = ShapesModel.parse(drawn, transformations={"global": aligned})
    sdata = spatial_data({"a": xy}, lambda _: {"global": to_pixels}, tumour=tumour)
    for to in ("tumour", sdata["tumour"]):
        np.testing.assert_allclose(measured(sdata, to=to, **arguments), exact(xy, SHELL, HOLE), atol=1e-6)
    with pytest.raises(ValueError, match="Pass the SpatialData"):
        measured(sdata["table"], to=sdata["tumour"])


def test_a_coordinate_system_for_each_sample(xy):
    tumour = ShapesModel.parse(polygon(), transformations={"b": Identity(), "global": Identity()})
    sdata = spatial_data({"a": xy, "b": xy[::-1]}, lambda name: {name: Identity(), "global": Identity()}, tumour=tumour)
    with pytest.warns(UserWarning, match="lack the structure.*'a'"):
        found = measured(sdata, to="tumour")
    np.testing.assert_allclose(found, np.append(np.full(400, np.nan), exact(xy[::-1], SHELL, HOLE)), atol=1e-6)


def test_a_shape_belongs_to_the_core_that_it_lies_on(xy):
    with pytest.warns(UserWarning, match="lack the structure.*'b'"):
        found = measured(cells(np.vstack([xy, xy + np.array([420, 0])]), np.repeat(["a", "b"], 400)), to=polygon())
    np.testing.assert_allclose(found, np.append(exact(xy, SHELL, HOLE), np.full(400, np.nan)), atol=1e-9)


def test_sections_that_lie_over_each_other_need_names(xy):
    adata, line = cells(np.vstack([xy, xy]), np.repeat(["a", "b"], 400)), shapely.LineString(SHELL)
    with pytest.raises(ValueError, match="could belong to either"):
        measured(adata, to=polygon())
    assert "distance" not in adata.obs
    by_column = gpd.GeoDataFrame({"section": ["b", "a"]}, geometry=[line, polygon().geometry[0]])
    for to in ({"a": polygon(), "b": line}, by_column):
        expected = np.append(exact(xy, SHELL, HOLE), to_segments(xy, SHELL))
        np.testing.assert_allclose(measured(adata, to=to), expected, atol=1e-9)


def test_points_and_circles(xy):
    others = {"dots": PointsModel.parse(HOLE), "vessels": ShapesModel.parse(HOLE, geometry=0, radius=20)}
    sdata = spatial_data({"a": xy}, lambda _: {"global": Identity()}, **others)
    np.testing.assert_allclose(measured(sdata, to="dots"), cdist(xy, HOLE).min(1), atol=1e-6)
    np.testing.assert_allclose(measured(sdata, to="vessels"), cdist(xy, HOLE).min(1) - 20, atol=1e-3)


def test_polygons_that_overlap_or_cross_themselves_have_one_outline():
    boxes = [shapely.box(0, 0, 60, 100), shapely.box(40, 0, 100, 100)]
    tie = shapely.Polygon([(200, 0), (300, 100), (300, 0), (200, 100)])
    found = to_shapes(np.array([[50.0, 50], [205, 50]]), np.array([*boxes, tie]), 500)
    np.testing.assert_allclose(found, [-50, -5])


def test_the_cells_with_a_label():
    adata = simulate(n_samples=4, n_cells=200)
    adata.obs["domain"] = np.where(adata.obs["cell_type"] == "type_0", "tumour", None)
    first = adata.obs["section"].iloc[0]
    adata.obs.loc[adata.obs["section"] == first, "domain"] = None
    with pytest.warns(UserWarning, match=first):
        found = measured(adata, to={"domain": "tumour"}, max_distance=30)
    for name, rows in adata.obs.groupby("section", observed=True).indices.items():
        inside, xy = (adata.obs["domain"] == "tumour").to_numpy(bool)[rows], adata.obsm["spatial"][rows]
        across = np.where(inside[:, None] != inside, cdist(xy, xy), np.inf).min(1).clip(max=30)
        np.testing.assert_allclose(found[rows], np.nan if name == first else np.where(inside, -across, across))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"to": {"section": "c"}}, "labels of obs"),
        ({"to": {"sectoin": "a"}}, "columns of obs, or the sections"),
        ({"to": "tumour"}, "this is an AnnData"),
        ({"to": shapely.Point(1e5, 0)}, "No cell lies within"),
        ({"to": shapely.Point(0, 0), "max_distance": 0}, "max_distance"),
        ({"to": shapely.Point(0, 0), "key_added": "section"}, "would be lost"),
    ],
)
def test_refusals(xy, arguments, message):
    with pytest.raises(ValueError, match=message):
        measured(cells(xy), **arguments)
