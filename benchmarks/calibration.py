"""The calibration and power study.

    python benchmarks/calibration.py [--seeds N] [--data FOLDER] [PART ...]

With `--data`, the real-tissue parts read merfish_hypothalamus_2mice.h5ad and xenium_breast_crop.h5ad from that folder.
Each needs `obs` columns `cell_type` and `section`, and `obsm["spatial"]` in µm.
"""

import argparse
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from truth import NUISANCE, analyse, with_truth

import spide_scverse as spide

COHORT = {
    "n_genes": 250,
    "n_types": 6,
    "n_pooled": 70,
    "n_condition": 70,
    "effect": (0.15, 0.25, 0.35, 0.5),
    **NUISANCE,
}
MANY_TYPES = {"n_types": 25, "n_genes": 60, "n_cells": 1000}
NOTHING = {"n_pooled": 0, "n_condition": 0}
BANDWIDTHS = (10, 30, 50, 70)
STRIPS = {"merfish_hypothalamus_2mice": 2, "xenium_breast_crop": 8}
REAL_RUNS = 40
SIGMAS = (10, 30, BANDWIDTHS)
# Model-labelled: the types of each lineage, and genes that only they express.
MARKERS = {
    "merfish_hypothalamus_2mice": {
        ("OD Mature", "OD Immature"): "Mbp Opalin Ermn Gjc3 Lpar1 Ttyh2 Ndrg1 Plin3 Sgk1",
        ("OD Immature",): "Pdgfra",
        ("Astrocyte", "Ependymal"): "Aldh1l1 Aqp4 Mlc1",
        ("Endothelial", "Pericytes"): "Fn1 Lmod1 Myh11 Slco1a4",
        ("Microglia",): "Selplg Slc15a3",
        ("Excitatory", "Inhibitory"): "Gad1 Slc17a6 Syt4",
    },
    "xenium_breast_crop": {
        ("Stromal", "Myoepithelial", "Endothelial"): "ADH1B CCDC80 CXCL12 DPT FBLN1 LUM MMP2 PDGFRA POSTN PTGDS SFRP4",
        ("Tumour", "Myoepithelial"): "CDH1 CEACAM6 EPCAM ERBB2 FASN FOXA1 GATA3 KRT7 KRT8 TACSTD2",
        ("T_Cell",): "CD3D CD3E CD3G CD8A TRAC",
        ("Macrophage", "Dendritic_Cell"): "C1QA C1QC CD163 CD68 LYZ",
        ("B_Cell",): "BANK1 CD79A MS4A1",
        ("Endothelial",): "CLDN5 CLEC14A VWF",
    },
}


def cohorts(seeds, **arguments):
    return (spide.datasets.simulate(**COHORT | arguments, rng=seed) for seed in range(seeds))


def by_test(analysed):
    return pd.concat([with_truth(adata) for adata in analysed], ignore_index=True).groupby("test")


def calls(rows):
    called, true = rows["qvalue"] <= 0.05, rows["truth"] != 0
    return {"true calls": (called & true).sum(), "FDP": (called & ~true).sum() / max(called.sum(), 1)}


def power(args):
    for n in (3, 4, 6, 12):
        analysed = [analyse(adata) for adata in cohorts(args.seeds, n_samples=2 * n, composition=0.3, leakage=0.05)]
        weighted = dict(list(by_test(analysed)))
        for adata in analysed:
            spide.tl.test(adata, weighted=False)
        for test, rows in by_test(analysed):
            unweighted = {f"{name}, unweighted": value for name, value in calls(rows).items()}
            yield {"patients": f"{n} v {n}", "test": test, **calls(weighted[test]), **unweighted}


def nulls(args):
    for name, arguments in {"3 v 3": {"n_samples": 6}, "6 v 6": {}, "6 v 6, 25 types": MANY_TYPES}.items():
        for test, rows in by_test(map(analyse, cohorts(3 * args.seeds, **arguments, **NOTHING))):
            ratios = {f"p < {alpha:g}": (rows["pvalue"] < alpha).mean() / alpha for alpha in (0.05, 1e-3, 1e-4)}
            yield {"patients": name, "test": test, "tests": len(rows), **ratios}


def bandwidths(args):
    for sigma in BANDWIDTHS:
        alone, combined = (
            by_test(analyse(adata, fitted) for adata in cohorts(args.seeds, sigma=sigma))
            for fitted in (sigma, BANDWIDTHS)
        )
        for test, rows in combined:
            found = calls(rows)
            share = found["true calls"] / calls(alone.get_group(test))["true calls"]
            yield {"true sigma": sigma, "test": test, **found, "of the right bandwidth's": share}


def panels(args):
    """All the responders follow type_1 in type_0, upwards."""
    cases = {"20 genes, 2 respond": (20, 2, False), "10 named of 300": (300, 10, True), "100 of 300": (300, 100, False)}
    for name, (n_genes, n_responders, named) in cases.items():
        genes = [f"gene_{number}" for number in range(n_responders)]
        planted = pd.DataFrame({"gene": genes, "index_type": "type_0", "niche_type": "type_1"})
        repeats = args.seeds * (8 if n_responders < 100 else 1)
        analysed = [
            analyse(adata, genes=genes if named else None)
            for adata in cohorts(repeats, n_genes=n_genes, n_types=4, triplets=planted, effect=0.4, one_sided=0)
        ]
        for test, rows in by_test(analysed):
            true = rows["truth"] != 0
            null = rows[~true] if named else rows[~true].query("index_type == 'type_0' and niche_type == 'type_1'")
            size = (rows["estimate"] / rows["truth"])[true].mean()
            yield {
                "case": name,
                "test": test,
                **calls(rows),
                "estimate / truth": size,
                "null rejection": (null["pvalue"] < 0.05).mean(),
            }


def strips(args):
    """Each section cut into strips of equal cell count, as stand-ins for patients, with a random condition."""
    for name, n_strips in STRIPS.items() if args.data else ():
        adata = ad.read_h5ad(args.data / f"{name}.h5ad")
        section = adata.obs["section"].astype(str)
        rank = pd.Series(adata.obsm["spatial"][:, 0], adata.obs_names).groupby(section).rank(method="first", pct=True)
        strip = (section + "_" + np.ceil(rank * n_strips).astype(str)).astype("category")
        arm = np.random.default_rng(0).permutation(strip.nunique()) % 2
        adata.obs = adata.obs[["cell_type"]].assign(patient=strip, section=strip, condition=arm[strip.cat.codes])
        yield name, adata


def real_nulls(args):
    for name, adata in strips(args):
        analyse(adata)
        for null, tests in {"block": ("pooled", "condition"), "labels": ("condition",)}.items():
            spide.tl.calibrate(adata, null=null, n=REAL_RUNS, rng=0, progress=False)
            for test in tests:
                table = spide.get.calibration(adata, test=test)
                types, bands = (table[table["by"] == by] for by in ("index_type", "expression"))
                yield {
                    "data": name,
                    "null": null,
                    "test": test,
                    "runs with calls": f"{table['runs_with_calls'][0]} of {table['n_runs'][0]}",
                    "lowest λ": types["null_lambda"].min(),
                    "highest λ": types["null_lambda"].max(),
                    "p < 1e-4 by band": " ".join(f"{ratio:.1f}" for ratio in bands["null_tail"]),
                }


def real_leakage(args):
    """Pooled calls that cannot be true: a lineage's marker, in a type of another lineage."""
    for name, adata in strips(args):
        home = {gene: types for types, genes in MARKERS[name].items() for gene in genes.split()}
        for leakage in (False, True):
            tables = (spide.get.results(analyse(adata, s, condition=None, leakage=leakage), fdr=0.05) for s in SIGMAS)
            called = pd.concat(tables)[["gene", "index_type"]].astype(str)
            foreign = [gene for gene, index in called.to_numpy() if index not in home.get(gene, [index])]
            counts = {"calls": len(called), "foreign": len(foreign), "which": " ".join(sorted(set(foreign))[:8])}
            yield {"data": name, "leakage": leakage, **counts}


PARTS = {part.__name__: part for part in (power, nulls, bandwidths, panels, real_nulls, real_leakage)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "These sections touch|Separate islands|These patients have only")
    for name in args.parts or PARTS:
        print(name, pd.DataFrame(PARTS[name](args)).round(3).to_string(index=False), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
