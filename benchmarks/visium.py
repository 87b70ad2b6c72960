"""Spots: null rates, random splits and planted effects on real tissue, the time beside Niche-DE, and memory.

pip install ".[benchmark]"
OMP_NUM_THREADS=1 python benchmarks/visium.py PART ... [--real her2st.h5ad]
"""

import argparse
import warnings

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from shapes import seconds
from truth import NUISANCE

import spide_scverse as spide

TRIPLET = ["gene", "index_type", "niche_type"]
TESTS = ("pooled", "condition")


def analyse(adata, sigma=None, sample_key="patient", **arguments):
    spide.tl.niches(adata, proportions_key="proportions", library_key="section", sigma=sigma)
    spide.tl.fit(adata, sample_key=sample_key, condition="condition", progress=False, **arguments)
    spide.tl.test(adata)
    return adata


def tally(adata, test, truth):
    table = spide.get.results(adata, test=test).astype(dict.fromkeys(TRIPLET, str))
    is_true = table.set_index(TRIPLET).index.isin(list(truth[TRIPLET].astype(str).itertuples(index=False)))
    called = (table["qvalue"] <= 0.05).to_numpy()
    return {"test": test, "planted": len(truth), "true": (called & is_true).sum(), "false": (called & ~is_true).sum()}


def summed(rows):
    table = pd.DataFrame(rows).groupby("test").sum()
    return table.assign(fdp=table["false"] / (table["true"] + table["false"])).reset_index()


def simulated(args):
    """Cohorts with every nuisance, and a fifth of the transcripts swapped."""
    tables, cohort = [], {"spots": True, "n_cells": 500, "mean_count": 5, "leakage": 0.2, "effect": (0.3, 0.4, 0.6)}
    for n_types in (3, 5, 8):
        rows = []
        for seed in range(10):
            adata = analyse(spide.datasets.simulate(n_types=n_types, **cohort, **NUISANCE, rng=seed), 150)
            rows += [tally(adata, test, adata.uns["truth"].query("test == @test")) for test in TESTS]
        tables.append(summed(rows).assign(n_types=n_types))
    return pd.concat(tables)


def sizes(args):
    """The planted effects' estimates over their true sizes."""
    rows = []
    for seed, weights in np.ndindex(4, 2):
        adata = spide.datasets.simulate(spots=True, n_cells=500, mean_count=5, effect=0.4, one_sided=0, rng=seed)
        adata.obsm["proportions"] = adata.obsm[["proportions", "true_proportions"][weights]]
        found = spide.get.results(analyse(adata, 150), test="pooled")
        both = found.merge(adata.uns["truth"], on=[*TRIPLET, "contrast"])
        rows.append(pd.DataFrame({"true weights": bool(weights), "ratio": both["estimate_x"] / both["estimate_y"]}))
    return pd.concat(rows).groupby("true weights").median().reset_index()


def random_arms(adata, rng):
    patients = adata.obs["sample_id"].unique()
    first = adata.obs["sample_id"].isin(rng.permutation(patients)[: len(patients) // 2]).to_numpy()
    adata.obs["condition"] = np.where(first, "b", "a")
    return first


def splits(args):
    """Thirty other labellings of the patients, at the default bandwidths."""
    adata = analyse(ad.read_h5ad(args.real), sample_key="sample_id")
    spide.tl.calibrate(adata, null="labels", n=30, rng=0, progress=False)
    table = spide.get.calibration(adata)
    table["weighted"] = table["null_lambda"] * table["n_tests"]
    by_sigma = table.query("by == 'expression'").groupby("sigma")[["weighted", "n_tests"]].sum()
    print((by_sigma["weighted"] / by_sigma["n_tests"]).rename("lambda"))
    return table.query("by == 'index_type'")[["group", "sigma", "null_lambda", "n_runs", "runs_with_calls"]]


def planted(args):
    """Thin one type's share of a gene's counts along a niche: in one arm, or in all patients."""
    real, rows = analyse(ad.read_h5ad(args.real), 200, "sample_id"), []
    candidates = spide.get.results(real).query("type_share > 0.3 and mean_count > 0.5").sort_values(TRIPLET)
    niches, weights = np.log1p(spide.get.niches(real)), real.obsm["proportions"]
    niches = (niches - niches.groupby(real.obs["section"], observed=True).transform("mean")).pipe(lambda x: x / x.std())
    for seed in range(5):
        adata, rng = real.copy(), np.random.default_rng(seed)
        counts, in_arm = sparse.csr_matrix(adata.X).toarray(), random_arms(adata, rng)
        truth = candidates.sample(frac=1, random_state=seed).drop_duplicates("gene").head(80)
        for number, row in enumerate(truth.itertuples()):
            own = weights[row.index_type].fillna(0).clip(0, 1).to_numpy(float)
            odds = row.type_share / (1.001 - row.type_share) * (1 - own.mean()) / own.mean()
            part = own * odds / (own * odds + 1 - own)
            slope = rng.choice([-0.7, 0.7]) * (2 * in_arm - 1 if number % 2 else 1)
            kept = np.exp(slope * niches[row.niche_type].fillna(0).clip(-1.5, 1.5).to_numpy() - 1.05)
            gene = adata.var_names.get_loc(row.gene)
            counts[:, gene] = rng.binomial(counts[:, gene].astype(int), (1 - part + part * kept).clip(0, 1))
        adata.X = sparse.csr_matrix(counts)
        analyse(adata, 200, "sample_id")
        rows += [tally(adata, test, truth.iloc[start::2]) for start, test in enumerate(TESTS)]
    return summed(rows)


def peer(args):
    """Niche-DE, which has no condition test, on all the sections together. Both take one bandwidth, in turns."""
    import pynichede

    rows = []
    for n_samples, n_spots, n_types in ((12, 900, 6), (8, 1600, 5), (20, 576, 8)):
        shape = {"n_samples": n_samples, "n_cells": n_spots, "n_types": n_types}
        adata = spide.datasets.simulate(spots=True, n_genes=300, mean_count=3, **shape, rng=0)
        times = np.array([(seconds(analyse, adata, 150), seconds(niche_de, pynichede, adata)) for _ in range(5)])
        medians = np.median([*times.T, times[:, 1] / times[:, 0]], 1)
        rows.append(shape | dict(zip(("ours", "peer", "ratio"), medians, strict=True)))
    return pd.DataFrame(rows)


def niche_de(pynichede, adata):
    counts, weights = adata.to_df(), adata.obsm["proportions"]
    reference = pd.DataFrame(np.linalg.lstsq(weights, counts)[0].clip(1e-3), weights.columns, counts.columns)
    xy = pd.DataFrame(adata.obsm["spatial"], counts.index, ["x", "y"])
    pynichede.NicheDE.from_matrices(counts, xy, reference, weights, sigma=[150]).effective_niche(large_scale=True).run(
        num_cores=1
    )


def memory(args):
    """50,000 spots, 10,000 genes and 10 types at the default bandwidths. Run it alone, on Linux."""
    small = spide.datasets.simulate(spots=True, n_cells=4200, n_types=10, n_genes=500, mean_count=0.5, rng=0)
    thinned, rng = [small.X.copy() for _ in range(20)], np.random.default_rng(0)
    for part in thinned:
        part.data = rng.binomial(part.data, 0.5).astype(np.int32)
        part.eliminate_zeros()
    adata = ad.AnnData(sparse.hstack(thinned, "csr"), small.obs, obsm=dict(small.obsm))
    del small, thinned, part
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = peak_gb()
    return pd.DataFrame([{"shape": adata.shape, "seconds": seconds(analyse, adata), "GB above": peak_gb() - before}])


def peak_gb():
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 1e6


PARTS = {part.__name__: part for part in (simulated, sizes, splits, planted, peer, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--real", help="the HER2-positive breast cohort of Andersson et al. 2021")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in args.parts:
        print(part, PARTS[part](args).round(3).to_string(index=False), sep="\n", flush=True)
