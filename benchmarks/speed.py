"""Time the analysis beside spiDE's solver, on one thread, per fitted cell and gene.

    pip install ".[benchmark]"
    python benchmarks/speed.py [--cells N] [--genes N] [--types N] [--patients N] [--no-peer]

`spanormpy.polish_nb` is the solver of spiDE's Python port. It gets the same counts and design, with its section
intercepts absorbed, from the same start: means in proportion to depth.
"""

import argparse
import time

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

import spide_scverse as spide

SIGMA = 30


def time_ours(adata):
    steps = {
        "niches": lambda: spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=SIGMA),
        "fit": lambda: spide.tl.fit(adata, sample_key="patient", condition="condition", device="cpu", progress=False),
        "test": lambda: spide.tl.test(adata),
    }
    seconds = {}
    for name, step in steps.items():
        start = time.perf_counter()
        step()
        seconds[name] = time.perf_counter() - start
    return seconds


def fitted_problems(adata):
    """The counts (genes, cells), the columns and the sections of each index type, as they were fitted."""
    niches = np.log1p(spide.get.niches(adata).to_numpy(float))
    for index_type, triplets in spide.get.results(adata, test="pooled").groupby("index_type", observed=True):
        own = (adata.obs["cell_type"] == index_type) & (np.ravel(adata.X.sum(1)) > 0)
        own &= own.groupby(adata.obs["patient"], observed=True).transform("sum") >= 10
        counts = adata.X[own.to_numpy()].toarray()
        columns = pd.DataFrame(np.column_stack([np.log(counts @ (1 / (counts.mean(0) + 1))), niches[own]]))
        section = pd.factorize(adata.obs["section"][own])[0]
        columns -= columns.groupby(section).transform("mean")
        yield counts[:, adata.var_names.isin(triplets["gene"])].T, columns.to_numpy(), section


def time_peer(counts, columns, section):
    from spanormpy import polish_nb

    indicators = np.eye(section.max() + 1)[section]
    design = np.hstack([columns, indicators])
    is_intercept = np.arange(design.shape[1]) >= columns.shape[1]
    start = np.zeros((len(counts), design.shape[1]))
    start[:, 0] = 1
    start[:, is_intercept] = np.log((counts @ indicators + 0.1) / (np.exp(columns[:, 0]) @ indicators))
    began = time.perf_counter()
    polish_nb(counts, design, start, 0.3, absorb=is_intercept, start_cols=is_intercept)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"cells": 50_000, "genes": 500, "types": 8, "patients": 12}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    adata = spide.datasets.simulate(
        n_samples=args.patients,
        n_cells=args.cells // args.patients,
        n_types=args.types,
        n_genes=args.genes,
        patient_shift=0.3,
        spatial_field=0.2,
        slope_variation=0.05,
        leakage=0.1,
        rng=0,
    )
    time_ours(spide.datasets.simulate(n_cells=200, rng=0))  # loads the libraries
    seconds = pd.DataFrame([time_ours(adata) for _ in range(3)]).median()
    seconds["niches + fit + test"] = seconds.sum()
    problems = list(fitted_problems(adata))
    if not args.no_peer:
        seconds["spanormpy.polish_nb"] = sum(time_peer(*problem) for problem in problems)

    size = sum(counts.size for counts, *_ in problems)
    print(f"{adata.n_obs:,} cells x {adata.n_vars:,} genes x {args.types} types in {args.patients} patients")
    print(pd.DataFrame({"seconds": seconds, "ns per fitted cell and gene": seconds / size * 1e9}).round(2))
    if not args.no_peer:
        print(f"The whole analysis is {seconds.iloc[-1] / seconds.iloc[-2]:.0f} times faster than the peer's solver.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
