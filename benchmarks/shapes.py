"""The simulated cohorts that the benchmarks time."""

import time

from truth import NUISANCE

import spide_scverse as spide

# Cells in all, then the simulator's arguments.
SHAPES = {
    "standard": (50_000, {"n_samples": 12, "n_types": 8, "n_genes": 500}),
    "6 patients": (40_000, {"n_samples": 6, "n_types": 5, "n_genes": 300}),
    "150 patients": (90_000, {"n_samples": 150, "n_types": 10, "n_genes": 300}),
    "40 types": (60_000, {"n_samples": 12, "n_types": 40, "n_genes": 300}),
    "18,000 sparse genes": (20_000, {"n_samples": 10, "n_types": 5, "n_genes": 18_000, "mean_count": 0.02}),
    "1,200 tiny sections": (60_000, {"n_samples": 20, "n_sections": 60, "n_types": 6, "n_genes": 300}),
    "deep counts": (30_000, {"n_samples": 12, "n_types": 6, "n_genes": 400, "mean_count": 100}),
    "100,000 cells": (100_000, {"n_samples": 20, "n_types": 12, "n_genes": 1000, "mean_count": 0.1}),
    "25 types": (134_000, {"n_samples": 30, "n_types": 25, "n_genes": 1500, "mean_count": 0.05}),
    "1,000,000 cells": (
        1_000_000,
        {"n_samples": 20, "n_sections": 10, "n_types": 12, "n_genes": 1000, "mean_count": 0.1},
    ),
}


def cohort(shape):
    n_cells, arguments = SHAPES[shape]
    per_section = n_cells // (arguments["n_samples"] * arguments.get("n_sections", 1))
    return spide.datasets.simulate(n_cells=per_section, leakage=0.1, **NUISANCE, **arguments, rng=0)


def seconds(function, *args, **arguments):
    start = time.perf_counter()
    function(*args, **arguments)
    return time.perf_counter() - start
