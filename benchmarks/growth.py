"""How the time grows with ten times the sections or the conditions, and what gene sets cost beside the fit.

OMP_NUM_THREADS=1 python benchmarks/growth.py
"""

import warnings

import numpy as np
import pandas as pd
from scale import DESIGN, steps
from shapes import cohort, seconds
from truth import NUISANCE, analyse

import spide_scverse as spide

REPEATS = 3


def side_by_side(name, first, second):
    times = np.median([(seconds(first), seconds(second)) for _ in range(REPEATS)], 0)
    return {"case": name, "seconds": times[0], "then": times[1], "ratio": times[1] / times[0]}


def sections():
    """Fields of view of 50 cells each, edge to edge."""

    def niches(n_sections):
        adata = spide.datasets.simulate(n_samples=4, n_cells=n_sections * 50 // 4, n_genes=20, rng=0)
        square = pd.Series(list(map(tuple, adata.obsm["spatial"] // 70)), adata.obs_names).astype(str)
        adata.obs["field"] = (adata.obs["patient"].astype(str) + square).astype("category")
        adata.obsm["spatial"][:, 0] += 1e5 * adata.obs["patient"].cat.codes.to_numpy()
        return lambda: spide.tl.niches(adata, cluster_key="cell_type", library_key="field", sigma=30)

    yield side_by_side("tl.niches: 1,200 touching sections, then 12,000", niches(1200), niches(12_000))


def conditions():
    adata = spide.datasets.simulate(n_samples=120, n_cells=500, n_types=8, n_genes=300, **NUISANCE, rng=0)
    for n in (3, 30):
        adata.obs[f"{n} arms"] = (adata.obs["patient"].cat.codes % n).astype(str)
    few, many = (lambda n=n: analyse(adata, condition=f"{n} arms", reference="0") for n in (3, 30))
    yield side_by_side("the analysis: 3 conditions, then 30", few, many)


def gene_sets():
    for shape in ("standard", "100,000 cells"):
        adata = analyse(cohort(shape))
        copy, sets = adata.copy(), steps(adata.var_names.to_numpy(), [30])["tl.gene_sets"]
        fit, test = lambda a=copy: spide.tl.fit(a, **DESIGN), lambda a=adata, s=sets: spide.tl.gene_sets(a, **s)
        yield side_by_side(f"{shape}: tl.fit, then 5,000 gene sets", fit, test)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "These sections touch")
    print(pd.DataFrame([*sections(), *conditions(), *gene_sets()]).round(2).to_string(index=False))
