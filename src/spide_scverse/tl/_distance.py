import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from spide_scverse._arrays import Array, members
from spide_scverse._cells.distances import to_cells, to_shapes
from spide_scverse._data.annotations import Annotations
from spide_scverse._data.checks.arguments import check_key, check_positive
from spide_scverse._data.checks.overlap import check_no_overlap
from spide_scverse._data.checks.scale import check_finite
from spide_scverse._data.coordinates import read_positions
from spide_scverse._data.obs import Data, labels, resolve_table, texts
from spide_scverse._data.sections import read_sections
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented
from spide_scverse._messages import listed, require_known


@documented(after=None)
def distance(
    data: Data,
    *,
    to: Any,
    library_key: str | None,
    key_added: str = "distance",
    max_distance: float = 200,
    spatial_key: str = "spatial",
    um_per_unit: float = 1,
    coordinate_system: str | None = None,
    table_key: str | None = None,
) -> None:
    """Measure each cell's distance in µm to a structure in its section, such as a tumour's edge or a vessel.

    The distance is negative inside the structure. Pass its column to `tl.niches` as one of the `gradients`.

    Parameters
    ----------
    to
        The cells with a label, as in `{"domain": "tumour"}`. Or polygons, lines or points: an element of the
        SpatialData or its name, a GeoDataFrame, a shapely geometry, or a list of these. An element follows its
        transformations; other shapes are taken to be in the cells' coordinates. A shape belongs to the sections that
        it lies on. If sections lie over each other, pass `{section: shapes}`, or give the shapes a column named as
        `library_key`.
    key_added
        The column of `obs` to write.
    max_distance
        Distances are capped at this on both sides, so that cells far from the structure do not set a slope.
    spatial_key, um_per_unit, coordinate_system
        The cells' coordinates, as in `tl.niches`.

    Returns
    -------
    None. Writes `obs[key_added]`, with NaN in a section that lacks the structure.

    Examples
    --------
    >>> spide.tl.distance(adata, to={"cell_type": "Tumour"}, library_key="section", key_added="to_tumour")
    """
    adata = resolve_table(data, table_key)
    store.check_can_hold(adata)
    check_key(key_added)
    check_positive(um_per_unit=um_per_unit, max_distance=min(max_distance, 1))
    section, xy = read_sections(adata, library_key), read_positions(data, adata, spatial_key, coordinate_system)[:, :2]
    check_finite(xy[section.codes >= 0])
    check_no_overlap(adata, xy * um_per_unit, section.codes.astype(int))
    if key_added in adata.obs.columns and adata.obs[key_added].dtype.kind != "f":
        raise ValueError(f"obs[{key_added!r}] holds something else, which would be lost. Choose another `key_added`.")

    cells, found = members(section.codes), np.full(adata.n_obs, np.nan)
    if isinstance(to, Mapping) and any(name in adata.obs.columns for name in to):
        is_inside = _labelled(adata, to)
        for rows in (rows for rows in cells if is_inside[rows].any()):
            found[rows] = to_cells(xy[rows] * um_per_unit, is_inside[rows], max_distance)
    else:
        annotations = Annotations(data, adata, xy, section, library_key, coordinate_system)
        for code, shapes in annotations.by_section(to).items():
            found[cells[code]] = um_per_unit * to_shapes(
                xy[cells[code]], np.concatenate(shapes), max_distance / um_per_unit
            )

    if not (abs(found) < max_distance * (1 - 1e-9)).any():
        raise ValueError(
            f"No cell lies within max_distance={max_distance:g} µm of the structure's edge. See that the structure is "
            "in the cells' coordinates, and that `um_per_unit` is right."
        )
    if lacking := [name for name, rows in zip(section.categories, cells, strict=True) if np.isnan(found[rows[0]])]:
        warnings.warn(f"These sections lack the structure, and get NaN: {listed(lacking)}.", stacklevel=2)
    adata.obs[key_added] = np.where(np.isinf(found), np.nan, found.clip(-max_distance, max_distance))


def _labelled(adata: AnnData, to: Mapping[str, Any]) -> Array:
    """The cells that have one of the labels in each of the columns."""
    is_inside = np.ones(adata.n_obs, bool)
    for name, wanted in to.items():
        found = labels(adata, name, "to")
        require_known(texts(wanted) or [], found.categories, "to", f"the labels of obs[{name!r}]")
        is_inside &= found.isin(texts(wanted) or [])
    return is_inside
