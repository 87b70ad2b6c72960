"""Read each cell's position from `obsm`, or from the elements that a SpatialData table annotates."""

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._data.messages import listed, require_known
from spide_scverse._data.table import Data, column, labels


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
        return _centroids(data, adata, coordinate_system)
    elif spatial_key not in adata.obsm:
        raise ValueError(
            f"The table has no obsm[{spatial_key!r}]. To take the centroids of the elements that it annotates, pass "
            f"`coordinate_system=` (there are: {listed(data.coordinate_systems)}); or name the key with `spatial_key=`."
        )
    return from_obsm(adata, spatial_key)


def _centroids(sdata: Data, adata: AnnData, coordinate_system: str) -> Array:
    from spatialdata import get_centroids
    from spatialdata.transformations import get_transformation

    if "spatialdata_attrs" not in adata.uns:
        raise ValueError("The table annotates no element, so it has no centroids. Leave `coordinate_system` out.")
    attributes = adata.uns["spatialdata_attrs"]
    region = labels(adata, attributes["region_key"], "region_key")
    instance = column(adata, attributes["instance_key"], "instance_key")
    positions = []
    for name in region.categories:
        systems = get_transformation(sdata[name], get_all=True)
        require_known([coordinate_system], systems, "coordinate_system", f"the coordinate systems of {name!r}")
        centroids = get_centroids(sdata[name], coordinate_system).compute()
        ids = instance[region == name]
        found = centroids.set_axis(centroids.index.astype(str)).reindex(ids.astype(str).to_numpy())
        positions.append(found[[axis for axis in "xyz" if axis in found]].set_axis(ids.index))
    return pd.concat(positions).reindex(instance.index).fillna({"z": 0}).to_numpy(float)
