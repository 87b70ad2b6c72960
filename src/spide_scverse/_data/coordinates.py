"""Read each cell's position from `obsm`, or from the elements that a SpatialData table annotates."""

from typing import Any, cast

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._data.masks import label_centroids
from spide_scverse._data.obs import Data, column, labels, text
from spide_scverse._messages import listed, require_known

SHARED_SYSTEMS = "the coordinate systems that all the table's elements have"


def from_obsm(adata: AnnData, spatial_key: str) -> Array:
    require_known([spatial_key], adata.obsm, "spatial_key", "the keys of obsm")
    values = adata.obsm[spatial_key]
    positions = np.asarray(values.to_memory() if hasattr(values, "to_memory") else values, float)
    if positions.ndim != 2 or positions.shape[1] not in (2, 3):
        raise ValueError(
            f"obsm[{spatial_key!r}] has shape {positions.shape}, not 2 or 3 coordinates per cell. "
            "Name the coordinates with `spatial_key=`."
        )
    return positions


def read_positions(data: Data, adata: AnnData, spatial_key: str, coordinate_system: str | None) -> Array:
    """Positions (cells, 2 or 3) in the user's units."""
    if isinstance(data, AnnData):
        if coordinate_system is not None:
            raise ValueError("`coordinate_system` needs the SpatialData: pass it instead of its table.")
    elif coordinate_system is not None:
        require_known([coordinate_system], _shared_systems(data, adata), "coordinate_system", SHARED_SYSTEMS)
        regions = _regions(adata)[1].categories
        return centroids(data, adata, {name: _systems(data, name)[coordinate_system] for name in regions})
    elif spatial_key not in adata.obsm:
        systems = listed(_shared_systems(data, adata))
        raise ValueError(
            f"The table has no obsm[{spatial_key!r}]. To take the centroids of the elements that it annotates, pass "
            f"`coordinate_system=` (there are: {systems}); or name the key with `spatial_key=`."
        )
    return from_obsm(adata, spatial_key)


def centroids(sdata: Data, adata: AnnData, systems: dict[str, str]) -> Array:
    """Of the cells of some elements, each in the coordinate system given for it. The other cells get NaN."""
    from spatialdata import get_centroids
    from spatialdata.models import Labels2DModel, Labels3DModel, PointsModel, get_model
    from spatialdata.transformations import get_transformation

    attributes, region = _regions(adata)
    instance, positions = column(adata, attributes["instance_key"], "instance_key"), []
    for name, system in systems.items():
        element = sdata[name]
        if get_model(element) in (Labels2DModel, Labels3DModel):
            transformations = {system: get_transformation(element, system)}
            element = PointsModel.parse(label_centroids(element), transformations=transformations)
        found, ids = get_centroids(element, system).compute(), instance[region == name]
        found = found.set_axis(found.index.map(text)).reindex(ids.map(text).to_numpy())
        positions.append(found[[axis for axis in "xyz" if axis in found]].set_axis(ids.index))
    return pd.concat(positions).reindex(instance.index).fillna({"z": 0}).to_numpy(float)


def regions_in(sdata: Data, adata: AnnData, systems: list[str], preferred: str | None) -> dict[str, list[str]]:
    """The table's elements that lie in each of some coordinate systems. Each element is given one.

    A system that not all of them have says which sample it belongs to, where one like "global" may hold them all.
    """
    own = {name: _systems(sdata, name) for name in _regions(adata)[1].categories}
    holds = {system: [name for name in own if system in own[name].values()] for system in systems}
    asked = {names.get(preferred or "") for names in own.values()}
    shared = sorted((system for system in systems if holds[system]), key=lambda system: system not in asked)
    if not shared:
        raise ValueError(
            f"The shapes lie in the coordinate systems {listed(systems)}, and none of the table's cells do. Give both "
            "a system in common with `spatialdata.transformations.set_transformation`."
        )
    particular = [system for system in shared if len(holds[system]) < len(own)] or shared[:1]
    chosen = {name: system for system in reversed(particular) for name in holds[system]}
    return {system: [name for name in chosen if chosen[name] == system] for system in dict.fromkeys(chosen.values())}


def _regions(adata: AnnData) -> tuple[dict[str, Any], pd.Categorical]:
    if "spatialdata_attrs" not in adata.uns:
        raise ValueError(
            "The table annotates no element, so it has no centroids. Leave `coordinate_system` out, and name the "
            "coordinates in obsm with `spatial_key=`."
        )
    attributes = adata.uns["spatialdata_attrs"]
    return attributes, labels(adata, attributes["region_key"], "region_key")


def _systems(sdata: Data, element: str) -> dict[str, str]:
    """An element's coordinate systems by name, and without the suffix that `concatenate` gives both it and them."""
    from spatialdata.transformations import get_transformation

    systems = list(cast(dict[str, Any], get_transformation(sdata[element], get_all=True)))
    suffixes = [element[at:] for at, letter in enumerate(element) if letter == "-"]
    plain = {system.removesuffix(suffix): system for suffix in suffixes for system in systems}
    return plain | {system: system for system in systems}


def _shared_systems(sdata: Data, adata: AnnData) -> list[str]:
    first, *others = (_systems(sdata, element) for element in _regions(adata)[1].categories)
    return [name for name in first if all(name in systems for systems in others)]
