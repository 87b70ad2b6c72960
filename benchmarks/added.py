"""Margins and ligands as niches: false calls, power and estimates on simulated cohorts, and what 100 ligands cost.

OMP_NUM_THREADS=1 python benchmarks/added.py [PART ...]
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import psutil
import shapely
from scale import Peak, in_a_new_process
from scipy.spatial import KDTree
from shapes import cohort, seconds
from truth import NUISANCE

import spide_scverse as spide

COHORT = {"n_samples": 12, "n_cells": 2500, "n_types": 5, "n_genes": 250, "n_pooled": 30, "n_condition": 30}
TISSUE = {"cluster_key": "cell_type", "library_key": "section"}
DESIGN = {"sample_key": "patient", "condition": "condition", "progress": False}
# The first genes are the ligands; then come the traps, the planted genes, and those that nothing is done to.
N_LIGANDS, FOLLOW_DENSITY, VARY_IN_SENDER, PLANTED = 8, range(10, 40), range(40, 60), range(60, 100)
LEAKAGE = 0.15
CASES = {
    "margin": {"adjust": False},
    "margin, adjusted": {},
    "2 ligands": {"ligands": 2},
    "8 ligands": {"ligands": 8},
    "4 bandwidths": {"ligands": 8, "sigma": (10, 30, 50, 70)},
    "programmes": {"ligands": 8, "shares_programmes": True, "leaks": False},
    "programmes, masked": {"ligands": 8, "shares_programmes": True},
}


def changed(rng, counts, cells, gene, log_change):
    """Thin or top up some cells' counts, so that their mean changes by so much."""
    own, factor = counts[cells, gene], np.exp(log_change)
    counts[cells, gene] = rng.binomial(own, factor.clip(max=1)) + rng.poisson(own * (factor - 1).clip(0))


def leaked(rng, adata, counts):
    """Each cell gives a share of its counts to its three nearest neighbours."""
    given = counts.copy()
    for rows in adata.obs.groupby("section", observed=True).indices.values():
        xy = adata.obsm["spatial"][rows]
        for neighbour in KDTree(xy).query(xy, [2, 3, 4])[1].T:
            moved = rng.binomial(counts[rows], LEAKAGE / 3)
            np.add.at(given, rows[neighbour], moved)
    return given


def with_margins(rng, adata):
    """A round tumour in each section but one."""
    shapes = {}
    for section, rows in list(adata.obs.groupby("section", observed=True).indices.items())[1:]:
        low, size = adata.obsm["spatial"][rows].min(0), np.ptp(adata.obsm["spatial"][rows], 0)
        shapes[section] = shapely.Point(low + size * rng.uniform(0.2, 0.8, 2)).buffer(size[0] * rng.uniform(0.2, 0.4))
    spide.tl.distance(adata, to=shapes, library_key="section", key_added="margin")


def with_ligands(rng, adata, counts, n_ligands, shares_programmes, leaks):
    """The first type sends them all. Each has a field of its own, and may keep the programmes of the gene it was."""
    sender = np.flatnonzero(adata.obs["cell_type"] == "type_0")
    fields = np.sin(
        adata.obsm["spatial"][sender] @ rng.normal(0, 1 / 60, (2, N_LIGANDS)) + rng.uniform(0, 7, N_LIGANDS)
    )
    level = counts[sender, :N_LIGANDS] if shares_programmes else counts[sender].mean(1, keepdims=True)
    counts[:, :N_LIGANDS] //= 10
    counts[sender, :N_LIGANDS] = rng.poisson(3 * level / level.mean(0) * np.exp(fields))
    for gene in VARY_IN_SENDER if leaks else ():
        counts[sender, gene] += rng.poisson(2.0 * counts[sender, gene % n_ligands])
    return {f"gene_{n}": "type_0" for n in range(n_ligands)}


def draw(seed, ligands=0, shares_programmes=False, leaks=True):
    """A cohort with margins, or with so many ligands. Returns it, the arguments of `tl.niches`, and the true slopes."""
    rng, adata = np.random.default_rng(seed), spide.datasets.simulate(**COHORT, **NUISANCE, mean_count=1.5, rng=seed)
    counts, treated = adata.X.toarray().astype(int), (adata.obs["condition"] == "treated").to_numpy()
    of_type = [np.flatnonzero(adata.obs["cell_type"] == f"type_{k}") for k in range(COHORT["n_types"])]
    if ligands:
        added = {"ligands": with_ligands(rng, adata, counts, ligands, shares_programmes, leaks)}
    else:
        with_margins(rng, adata)
        added = {"gradients": "margin"}
    adata.X = counts
    spide.tl.niches(adata, **TISSUE, sigma=30, **added)
    niches = spide.get.niches(adata)
    values = np.log1p(niches.iloc[:, -ligands:]) if ligands else niches[["margin"]]
    sd, truth = values.std(), []
    values = (values - values.groupby(adata.obs["section"], observed=True).transform("mean")).fillna(0)
    for gene in PLANTED:
        k, niche, differs = rng.integers(1, len(of_type)), rng.choice(values.columns), gene % 2
        slope, cells = rng.choice([-1, 1]) * (0.6 if ligands else 0.3) / sd[niche], of_type[k]
        changed(rng, counts, cells, gene, slope * values[niche].to_numpy()[cells] * (treated[cells] | (not differs)))
        names = f"gene_{gene}", f"type_{k}", niche
        truth += [(*names, "condition", slope * differs), (*names, "pooled", np.nan if differs else slope)]
    density = niches["type_0"].to_numpy()
    for gene in FOLLOW_DENSITY if ligands else ():
        curve = [np.log1p(density), np.tanh(density / density.mean()) * 2, density / density.mean()][gene % 3]
        for cells in of_type[1:]:
            changed(rng, counts, cells, gene, 0.6 * (curve - curve.mean())[cells] * (treated[cells] | (gene % 2 == 0)))
    adata.X = leaked(rng, adata, counts)
    return adata, added, pd.DataFrame(truth, columns=["gene", "index_type", "niche_type", "test", "truth"])


def scored(seed, sigma=30, adjust=True, **drawn):
    adata, added, truth = draw(seed, **drawn)
    spide.tl.niches(adata, **TISSUE, sigma=sigma, **added)
    spide.tl.fit(adata, **DESIGN, adjust=adjust)
    spide.tl.test(adata)
    table = pd.concat([spide.get.results(adata, test=test).assign(test=test) for test in ("condition", "pooled")])
    table = table[~table["niche_type"].isin(adata.obs["cell_type"].cat.categories)]
    table = table.astype(dict.fromkeys(truth.columns[:3], str)).merge(truth, "left", indicator="is_planted")
    # A ligand is tested alone, so it truly goes with the genes that follow another ligand of its sender.
    driven = table.assign(by=table["is_planted"] == "both").groupby(["gene", "index_type"])["by"].transform("any")
    table = table[(table["is_planted"] == "both") | ~driven]
    table["is_null"] = (table["is_planted"] != "both") | (table["truth"] == 0)
    return table.assign(number=table["gene"].str.removeprefix("gene_").astype(int), called=table["qvalue"] <= 0.05)


def calibration(args):
    for name in args.cases:
        table = pd.concat(scored(seed, **CASES[name]) for seed in range(args.seeds))
        for test, rows in table.groupby("test"):
            null, planted = rows[rows["is_null"]], rows[rows["truth"].fillna(0) != 0]
            traps = {"follows density": FOLLOW_DENSITY, "leaks": VARY_IN_SENDER} if "ligands" in CASES[name] else {}
            yield {
                "case": name,
                "test": test,
                "null rejection": (null["pvalue"] < 0.05)[null["number"] >= PLANTED.start].mean(),
                "calls": rows["called"].sum(),
                "FDP": null["called"].sum() / max(rows["called"].sum(), 1),
                "recall": planted["called"].mean(),
                "estimate / truth": (planted["estimate"] / planted["truth"]).mean()
                if "sigma" not in CASES[name]
                else np.nan,
                **{f"{trap}: {what}": value for trap, genes in traps.items() for what, value in _trap(null, genes)},
            }


def _trap(null, genes):
    own = null[null["number"].isin(genes)]
    return ("rejection", (own["pvalue"] < 0.05).mean()), ("calls", own["called"].sum())


def measured(shape, n_ligands):
    """The seconds of the faster of two analyses, and their peak GB: above the input, and in all."""
    adata, peak = cohort(shape), Peak()
    types = adata.obs["cell_type"].cat.categories
    ligands = {gene: types[n % len(types)] for n, gene in enumerate(adata.var_names[:n_ligands])}

    def analyse(data, **added):
        spide.tl.niches(data, **TISSUE, sigma=30, **added)
        spide.tl.fit(data, **DESIGN, device="cpu")
        spide.tl.test(data)

    analyse(spide.datasets.simulate(rng=0))
    held = psutil.Process().memory_info().rss / 1e9
    peak.start()
    return min(seconds(analyse, adata, ligands=ligands or None) for _ in range(2)), peak.gb - held, peak.gb


def cost(args):
    for shape in args.shapes:
        without, added = (np.array(in_a_new_process(measured, shape, n_ligands)) for n_ligands in (0, 100))
        for name, values in {"without": without, "100 ligands": added, "ratio": added / without}.items():
            yield {"shape": shape, "case": name, **dict(zip(["seconds", "GB above", "GB"], values, strict=True))}


PARTS = {part.__name__: part for part in (calibration, cost)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shapes", nargs="+", default=["standard", "100,000 cells"])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "These sections lack")
    for name in args.parts or PARTS:
        print(name, pd.DataFrame(PARTS[name](args)).round(3).to_string(index=False), "", sep="\n", flush=True)
