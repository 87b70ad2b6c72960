"""False calls where some slopes split the patients into hidden groups.

    python benchmarks/hidden_groups.py [--seeds N] [--method NAME] [--slope SIZE] [--patients N ...]

Nothing differs between the conditions, and no slope has a mean other than zero. But in one triplet of twenty, a coin
gives each patient a rising or a falling slope, as an unrecorded subtype of the disease might.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import sparse, special
from truth import NUISANCE, analyse

import spide_scverse as spide

COHORT = {"n_cells": 500, "n_types": 3, "n_genes": 2000, "mean_count": 2, "n_pooled": 0, "n_condition": 0, **NUISANCE}
PER_TYPE = 200
TRIPLET = ["gene", "index_type", "niche_type"]


def split_patients(adata, slope, rng):
    """Plant the slopes by dropping counts at random, and return their triplets."""
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
    niches = np.log1p(spide.get.niches(adata).to_numpy(float))
    types, counts, planted = adata.obs["cell_type"].cat.categories, adata.X.toarray(), []
    for number, index_type in enumerate(types):
        cells = np.flatnonzero(adata.obs["cell_type"] == index_type)
        patient = adata.obs["patient"].cat.codes.to_numpy()[cells]
        centred = niches[cells] - pd.DataFrame(niches[cells]).groupby(patient).transform("mean").to_numpy()
        genes = rng.choice(adata.n_vars, PER_TYPE, replace=False)
        niche = (number + rng.integers(1, len(types), PER_TYPE)) % len(types)
        slopes = rng.choice([-slope, slope], (patient.max() + 1, PER_TYPE))[patient]
        kept = special.expit(2 * slopes * (centred / centred.std(0))[:, niche])
        counts[np.ix_(cells, genes)] = rng.binomial(counts[np.ix_(cells, genes)], kept)
        planted += [(gene, index_type, name) for gene, name in zip(adata.var_names[genes], types[niche], strict=True)]
    adata.X = sparse.csr_matrix(counts)
    return planted


def tested(n_patients, seed, args):
    rng = np.random.default_rng(seed)
    adata = spide.datasets.simulate(n_samples=n_patients, **COHORT, rng=rng)
    planted = split_patients(adata, args.slope, rng)
    analyse(adata, method=args.method)
    for test in ("condition", "pooled"):
        rows = spide.get.results(adata, test=test).set_index(TRIPLET)
        yield rows[["pvalue", "qvalue"]].assign(test=test, seed=seed, hidden=rows.index.isin(planted))


def excess(n_patients, args):
    table = pd.concat(rows for seed in range(args.seeds) for rows in tested(n_patients, seed, args))
    for test, rows in table.groupby("test"):
        kinds = {"hidden groups": rows[rows["hidden"]], "the others": rows[~rows["hidden"]], "whole table": rows}
        for kind, some in kinds.items():
            yield {
                "patients": n_patients,
                "test": test,
                "triplets": kind,
                "tests": len(some),
                **{f"p < {alpha:g}": (some["pvalue"] < alpha).mean() / alpha for alpha in (0.05, 1e-3)},
                "cohorts with calls": some.query("qvalue <= 0.05")["seed"].nunique(),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--method", default="moderated")
    parser.add_argument("--slope", type=float, default=0.3, help="per SD of the niche")
    parser.add_argument("--patients", type=int, nargs="+", default=[6, 12, 24])
    args = parser.parse_args()
    for n in args.patients:
        print(pd.DataFrame(excess(n, args)).round(2).to_string(index=False), "", sep="\n", flush=True)
