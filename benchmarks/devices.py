"""Time `tl.fit` on a GPU beside the CPU, and see that both give the same statistics.

python benchmarks/devices.py [SHAPE ...]
"""

import sys

import pandas as pd
import torch
from shapes import cohort, seconds

import spide_scverse as spide

SHAPES = ["standard", "150 patients", "40 types", "18,000 sparse genes", "100,000 cells"]


def compare(shape):
    adata, row, tables = cohort(shape), {"shape": shape}, []
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
    design = {"sample_key": "patient", "condition": "condition", "progress": False}
    for name, device, n_jobs in (("1 thread", "cpu", 1), ("4 threads", "cpu", 4), ("GPU", "cuda", None)):
        repeats = range(1 if n_jobs else 2)
        row[name] = min(seconds(spide.tl.fit, adata, device=device, n_jobs=n_jobs, **design) for _ in repeats)
        spide.tl.test(adata)
        tables.append(spide.get.results(adata).set_index(["gene", "index_type", "niche_type"])["stat"])
    return row | {"largest difference in stat": (tables[0] - tables[-1]).abs().max()}


if __name__ == "__main__":
    print("Seconds, with", torch.cuda.get_device_name())
    for shape in sys.argv[1:] or SHAPES:
        print(pd.Series(compare(shape)).to_frame().T.to_string(index=False), flush=True)
