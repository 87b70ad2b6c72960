"""The CPU time of `get.patient_slopes` for all calls, beside that of the fit.

python benchmarks/slope_matrix.py [--scale N]
"""

import argparse
from time import process_time

from truth import NUISANCE

import spide_scverse as spide

CELLS = {"cluster_key": "cell_type", "sigma": [10, 30, 50, 70]}
# The simulator's arguments, then those of the niches.
COHORTS = {
    "cells": ({"n_cells": 1500, "n_types": 6}, CELLS),
    "ligands": ({"n_cells": 800, "n_types": 4}, CELLS | {"ligands": {f"gene_{g}": "type_0" for g in range(8)}}),
    "spots": ({"n_cells": 400, "spots": True}, {"proportions_key": "proportions", "sigma": [150, 300]}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=int, default=1, help="times the genes and the effects")
    scale = parser.parse_args().scale
    sizes = {"n_genes": 300 * scale, "n_pooled": 200 * scale, "n_condition": 200 * scale}
    for name, (simulated, niches) in COHORTS.items():
        adata = spide.datasets.simulate(**sizes, **simulated, **NUISANCE, effect=0.5, leakage=0.1, rng=0)
        spide.tl.niches(adata, library_key="section", **niches)
        start = process_time()
        spide.tl.fit(adata, sample_key="patient", condition="condition", progress=False)
        fit = process_time() - start
        spide.tl.test(adata)
        for test in ("condition", "pooled"):
            start = process_time()
            n_calls = spide.get.patient_slopes(adata, test=test).n_vars
            print(f"{name}, {n_calls} {test} calls: {process_time() - start:.2f} s; the fit: {fit:.2f} s")


if __name__ == "__main__":
    main()
