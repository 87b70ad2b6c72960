"""Time every public function, with its peak memory, through AnnData, SpatialData and a zarr store on disk.

    python benchmarks/scale.py [--inputs INPUT ...] [--core] [--sigma S ...] [--folder FOLDER] [SHAPE ...]

Each run is a process of its own. Memory is its peak resident size in GB: above what it held once the input was open,
and in all. Cohorts are kept in `--folder`, if given, for the next run.
"""

import argparse
import io
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anndata as ad
import matplotlib
import numpy as np
import pandas as pd
import psutil
import zarr
from shapes import SHAPES, cohort, seconds

import spide_scverse as spide

INPUTS = ("anndata", "spatialdata", "disk", "lazy")
DESIGN = {"sample_key": "patient", "condition": "condition", "progress": False}


def steps(genes, sigma):
    rng, triplet = np.random.default_rng(0), {"index": "type_0", "niche": "type_1"}
    net = {number: rng.choice(genes, rng.integers(10, 100), replace=False) for number in range(5000)}
    return {
        "tl.niches": {"cluster_key": "cell_type", "library_key": "section", "sigma": sigma},
        "tl.fit": DESIGN,
        "tl.test": {},
        "tl.composition": DESIGN,
        "tl.proximity": {"sample_key": "patient", "condition": "condition"},
        "tl.sensitivity": {"within": "subtype", "progress": False},
        "tl.gene_sets": {"net": net, "progress": False},
        "tl.calibrate": {"n": 1, "rng": 0, "progress": False},
        "tl.distance": {"to": {"cell_type": "type_1"}, "library_key": "section"},
        "tl.spatial_blocks": {"library_key": "patient", "n_blocks": 4},
        "tl.regions": {"groupby": "subtype", "library_key": "section", "sample_key": "patient", "progress": False},
        **{f"get.{name}": {} for name in spide.get.__all__ if name != "ligand_receptor"},
        **{f"pl.{name}": {} for name in spide.pl.__all__},
        **{name: {"n_samples": [12, 24], "log2fc": 1} for name in ("get.power", "pl.power")},
        "get.niches": {"sigma": sigma[0]},
        "pl.niche": {"niche": "type_1"},
        "pl.pairs": {"test": "pooled"},
        **dict.fromkeys(["get.slopes", "pl.spatial", "pl.triplet", "pl.slopes", "pl.gradient"], triplet),
    }


def call(name, data, arguments):
    module, function = name.split(".")
    result = getattr(getattr(spide, module), function)(data, **arguments)
    if module == "pl":
        result.figure.savefig(io.BytesIO(), format="png")
        matplotlib.pyplot.close()


class Peak(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.gb = 0

    def run(self):
        process = psutil.Process()
        while not threading.Event().wait(0.02):
            self.gb = max(self.gb, process.memory_info().rss / 1e9)


def on_disk(path):
    store = zarr.open(path, mode="r")
    return ad.AnnData(
        ad.io.sparse_dataset(store["X"]), **{name: ad.io.read_elem(store[name]) for name in ("obs", "var", "obsm")}
    )


def measure(path, kind, sigma, core):
    import spatialdata as sd
    import torch  # noqa: F401 - so that loading it counts as neither a step's time nor its memory

    matplotlib.use("agg")
    data = adata = {"disk": on_disk, "lazy": ad.experimental.read_lazy}.get(kind, ad.read_zarr)(path)
    if kind == "spatialdata":
        data = sd.SpatialData(tables={"table": sd.models.TableModel.parse(adata)})
    peak, held, rows = Peak(), psutil.Process().memory_info().rss / 1e9, {}
    peak.start()
    for name, arguments in list(steps(adata.var_names.to_numpy(), sigma).items())[: 3 if core else None]:
        if "index" in arguments:
            arguments = arguments | {"gene": spide.get.gene_fits(data)["gene"].iloc[0]}
        peak.gb = held
        rows[name] = {"s": seconds(call, name, data, arguments), "GB above": peak.gb - held, "GB": peak.gb}
    return pd.DataFrame(rows).T


def write(shape, path):
    cohort(shape).write_zarr(path)


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", help="; ".join(SHAPES))
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--core", action="store_true", help="niches, fit and test only")
    parser.add_argument("--sigma", nargs="+", type=float, default=[10, 30, 50, 70])
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for shape in args.shapes or SHAPES:
            path = (args.folder or Path(temporary)) / f"{shape}.zarr"
            if not path.exists():
                in_a_new_process(write, shape, path)
            tables = {kind: in_a_new_process(measure, path, kind, args.sigma, args.core) for kind in args.inputs}
            print(shape, pd.concat(tables, axis=1).round(2).to_string(), "", sep="\n", flush=True)
