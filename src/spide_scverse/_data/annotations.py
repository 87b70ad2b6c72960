"""A pathologist's shapes, shared out between the sections and moved into the coordinates of their cells."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import shapely
from anndata import AnnData

from spide_scverse._arrays import Array, members
from spide_scverse._data.coordinates import centroids, regions_in
from spide_scverse._data.obs import Data, text
from spide_scverse._messages import listed, require_known

# A circle drawn with so many segments to a quarter is off by 2e-5 of its radius.
QUARTER_SEGMENTS = 128
# As a share of a section's extent. Centroids that were computed in two ways differ by less.
MAX_MISFIT = 0.01
# Of the smaller one's area. The hulls of sections that lie side by side overlap by less.
MAX_OVERLAP = 0.5


@dataclass(frozen=True)
class Annotations:
    """Where the cells of a table lie, for any annotation to be set against."""

    data: Data
    adata: AnnData
    xy: Array  # (cells, 2), in the user's units
    section: pd.Categorical
    library_key: str | None
    coordinate_system: str | None

    def by_section(self, to: Any) -> dict[int, list[Array]]:
        """The shapes of each section that has any, in the units of `xy`."""
        if isinstance(to, Mapping):
            require_known(map(text, to), self.section.categories, "to", "the columns of obs, or the sections")
        found: dict[int, list[Array]] = {}
        for name, own in to.items() if isinstance(to, Mapping) else [(None, to)]:
            for element in own if isinstance(own, list | tuple) else [own]:
                for code, shapes in self._placed(self._element(element), name).items():
                    found.setdefault(code, []).append(shapes)
        return found

    def _placed(self, element: Any, section: Any) -> dict[int, Array]:
        shapes, systems = _geometry(element), getattr(element, "attrs", {}).get("transform", {})
        if systems and not isinstance(self.data, AnnData):
            return self._through_systems(element, shapes, systems, section)
        if not all(np.allclose(_matrix(one), np.eye(3, 2)) for one in systems.values()):
            raise ValueError("These shapes have a transformation. Pass the SpatialData, not its table, to follow it.")
        return self._shared_out(element, shapes, self.xy, section)

    def _through_systems(self, element: Any, shapes: Array, systems: dict[str, Any], section: Any) -> dict[int, Array]:
        placed, cells = {}, members(self.section.codes, len(self.section.categories))
        for system, regions in regions_in(self.data, self.adata, list(systems), self.coordinate_system).items():
            beside = centroids(self.data, self.adata, dict.fromkeys(regions, system))[:, :2]
            moved = _moved(shapes, _matrix(systems[system]))
            for code, own in self._shared_out(element, moved, beside, section).items():
                placed[code] = _moved(own, _affine_fit(beside[cells[code]], self.xy[cells[code]], system))
        return placed

    def _element(self, element: Any) -> Any:
        if not isinstance(element, str):
            return element
        if isinstance(self.data, AnnData):
            raise ValueError(
                f"to={element!r} would name an element of a SpatialData, but this is an AnnData. Pass the SpatialData, "
                "or the shapes themselves, or `{column: label}` for the cells with a label."
            )
        require_known([element], [*self.data.shapes, *self.data.points], "to", "the shapes and the points")
        return self.data[element]

    def _shared_out(self, element: Any, shapes: Array, xy: Array, section: Any) -> dict[int, Array]:
        """By the section that was named, by a column of the element or, failing those, by where the shapes lie."""
        codes, names = np.where(np.isfinite(xy[:, 0]), self.section.codes, -1), self.section.categories
        cells = {code: rows for code, rows in enumerate(members(codes)) if len(rows)}
        if section is not None:
            shape, code = np.arange(len(shapes)), np.full(len(shapes), names.get_loc(text(section)))
        elif self.library_key in getattr(element, "columns", ()):
            shape, code = np.arange(len(shapes)), names.get_indexer(pd.Index(map(text, element[self.library_key])))
        else:
            hulls = shapely.convex_hull([shapely.multipoints(xy[rows]) for rows in cells.values()])
            shape, hull = _nearest_hulls(shapes, hulls, names[list(cells)])
            code = np.array(list(cells), int)[hull]
        is_drawn = ~shapely.is_missing(shapes[shape]) & ~shapely.is_empty(shapes[shape])
        return {
            own: shapes[shape[is_drawn & (code == own)]] for own in np.unique(code[is_drawn]).tolist() if own in cells
        }


def _geometry(element: Any) -> Array:
    """Shapely's shapes, from one of them, from points or from a GeoDataFrame, in which a radius makes a circle."""
    if isinstance(element, shapely.Geometry):
        return np.array([element])
    if hasattr(element, "compute"):
        return shapely.points(element[["x", "y"]].compute().to_numpy(float))
    if not hasattr(element, "geometry"):
        raise TypeError(f"`to` must be shapes, the name of an element, or a dict, not {type(element).__name__}.")
    shapes = np.array(element.geometry.array, object)
    if "radius" in getattr(element, "columns", ()):
        is_circle = (shapely.get_dimensions(shapes) == 0) & (element["radius"].to_numpy(float) > 0)
        shapes[is_circle] = shapely.buffer(
            shapes[is_circle], element["radius"][is_circle].to_numpy(float), quad_segs=QUARTER_SEGMENTS
        )
    return shapes


def _matrix(transformation: Any) -> Array:
    return transformation.to_affine_matrix(("x", "y"), ("x", "y"))[:2].T


def _nearest_hulls(shapes: Array, hulls: Array, names: pd.Index) -> Array:
    """Pairs of a shape and a section that it touches or, if there is none, that lies nearest."""
    tree = shapely.STRtree(hulls)
    first, second = tree.query(hulls, "intersects")
    common, area = shapely.area(shapely.intersection(hulls[first], hulls[second])), shapely.area(hulls)
    if (overlap := (first < second) & (common > MAX_OVERLAP * np.minimum(area[first], area[second]))).any():
        raise ValueError(
            f"The sections {listed(names[[first[overlap][0], second[overlap][0]]])} lie over each other, so a shape "
            "could belong to either. Pass `to={section: shapes}`, or give the shapes a column named as `library_key`."
        )
    return tree.query_nearest(shapes)


def _affine_fit(source: Array, target: Array, system: str) -> Array:
    """The map (3, 2) that takes a section's cells from a coordinate system to where the table has them."""
    known = np.isfinite(source[:, 0])
    origin, target = source[known].mean(0), target[known]
    columns = np.column_stack([source[known] - origin, np.ones(len(target))])
    matrix, _, rank, _ = np.linalg.lstsq(columns, target)
    if rank < 3 or np.std(columns @ matrix - target) > MAX_MISFIT * np.ptp(target, 0).max():
        raise ValueError(
            f"The cells' coordinates in obsm do not follow from those in the coordinate system {system!r}, where the "
            f"shapes are. Pass coordinate_system={system!r}, with its `um_per_unit`."
        )
    return np.vstack([matrix[:2], matrix[2] - origin @ matrix[:2]])


def _moved(shapes: Array, matrix: Array) -> Array:
    return shapely.transform(shapes, lambda xy: xy @ matrix[:2] + matrix[2])
