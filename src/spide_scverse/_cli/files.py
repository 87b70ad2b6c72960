"""Open the input, and keep the output away from it."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import anndata as ad
import h5py
import zarr

from spide_scverse._data.obs import Data


def read(path: Path, backed: bool = False) -> Data:
    if path.is_file() and h5py.is_hdf5(path):
        return ad.read_h5ad(path, backed="r" if backed else None)
    if not any((path / name).exists() for name in ("zarr.json", ".zgroup")):
        raise ValueError(f"{path} is not an h5ad file or a zarr store. Give one with an AnnData or a SpatialData.")
    if backed:
        raise ValueError("--backed is for an h5ad file. Leave it out for a zarr store.")
    if zarr.open_group(path, mode="r").attrs.get("encoding-type") == "anndata":
        return ad.read_zarr(path)
    if find_spec("spatialdata") is None:
        raise ValueError(f"{path} holds no AnnData. For a SpatialData store, run `pip install spatialdata` first.")
    import spatialdata

    return spatialdata.read_zarr(path)


def check_outputs(source: Path, outputs: Iterable[Path], overwrite: bool) -> None:
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    for output in outputs:
        if any(path.exists() and path.samefile(source) for path in (output, *output.resolve().parents)):
            raise ValueError(f"Writing {output} would change the input. Choose another --out.")
        if output.is_dir():
            raise IsADirectoryError(f"{output} is a folder, where a file is to be written. Choose another --out.")
        if output.exists() and not overwrite:
            raise FileExistsError(f"{output} exists. Choose another --out, or pass --overwrite.")
