"""Survival as the condition: null rejection, planted effects, and agreement with a Cox model of the patients' slopes.

python benchmarks/survival.py [--runs N] [--mibi mibi_breast_20patients.h5ad]
"""

import argparse

import anndata as ad
import numpy as np
import pandas as pd
from statsmodels.duration.hazard_regression import PHReg
from truth import NUISANCE

import spide_scverse as spide

COHORT = {"n_cells": 500, "n_types": 4, "n_genes": 100, "n_pooled": 20, "design": "continuous", **NUISANCE}
TRIPLET = ["gene", "index_type", "niche_type"]
# Patients, and the longest follow-up.
NULLS = {"40 patients": (40, 2.5), "40 patients, few events": (40, 0.4), "20 patients": (20, 1.5)}


def cohort(seed, **arguments):
    adata = spide.datasets.simulate(**COHORT | arguments, rng=seed)
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
    return adata


def draw_outcome(adata, rng, log_hazard, follow_up):
    patient = adata.obs["patient"].cat.codes.to_numpy()
    hazard = np.exp(log_hazard - log_hazard.mean()).groupby(patient).first().to_numpy()
    death, censoring = rng.exponential(1 / hazard), rng.uniform(0, follow_up, len(hazard))
    adata.obs["time"], adata.obs["died"] = np.minimum(death, censoring)[patient], (death <= censoring)[patient]
    return (death <= censoring).sum()


def analyse(adata, **arguments):
    spide.tl.fit(
        adata, **{"sample_key": "patient", "condition": "time", "event": "died", "progress": False} | arguments
    )
    spide.tl.test(adata)
    return spide.get.results(adata)


def report(name, runs):
    rates, pvalues = pd.Series([(run["pvalue"] < 0.05).mean() for run in runs]), pd.concat(runs)["pvalue"]
    print(
        f"{name}: p < 0.05 in {rates.mean():.4f} ± {rates.sem():.4f}, p < 0.001 in {(pvalues < 0.001).mean():.5f}; "
        f"{sum((run['qvalue'] <= 0.05).any() for run in runs)} of {len(runs)} runs made a call"
    )


def simulated_nulls(n_runs):
    """Age moves both the hazard and a tenth of the slopes, and is adjusted for."""
    for name, (n_samples, follow_up) in NULLS.items():
        runs, events = [], []
        for seed in range(n_runs):
            adata, rng = (
                cohort(seed, n_samples=n_samples, n_condition=0, covariate_effect=0.1),
                np.random.default_rng(seed),
            )
            while (n_events := draw_outcome(adata, rng, 0.08 * adata.obs["age"], follow_up)) < 6:
                pass
            runs.append(analyse(adata, covariates="age"))
            events.append(n_events)
        report(f"{name} ({np.mean(events):.0f} events)", runs)


def planted(n_runs):
    for seed in range(n_runs):
        adata = cohort(seed, n_samples=40, n_cells=1500, n_genes=40, n_condition=20, slope_variation=0.15)
        draw_outcome(adata, np.random.default_rng(seed), 3 * adata.obs["condition"], 4)
        found = analyse(adata, index="type_0")
        truth = adata.uns["truth"].query("test == 'condition' and index_type == 'type_0'")
        outcome = adata.obs.groupby("patient")[["time", "died"]].first()
        precise, cox = found[found["mean_count"] > 0.5], []
        for gene, index, niche in precise[TRIPLET].to_numpy():
            own = spide.get.slopes(adata, gene=gene, index=index, niche=niche).join(outcome, on="sample").dropna()
            cox.append(PHReg(own["time"], own[["slope"]], own["died"]).fit().tvalues[0])
        calls = found[found["qvalue"] <= 0.05]
        print(
            f"planted: {len(calls.merge(truth, on=TRIPLET))} of {len(truth)} found in {len(calls)} calls; Spearman "
            f"with Cox over {len(cox)} triplets: {precise['stat'].corr(pd.Series(cox, precise.index), 'spearman'):.3f}"
        )


def shuffled_mibi(path, n_runs, measure):
    adata, rng = ad.read_h5ad(path), np.random.default_rng(0)
    if measure == "counts":
        adata.X = np.round(adata.X * 20)
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
    patient, runs = adata.obs["sample_id"].cat.codes.to_numpy(), []
    outcome = adata.obs.groupby(patient)[["survival_time", "survival"]].first().to_numpy()
    for order in [np.arange(len(outcome)), *(rng.permutation(len(outcome)) for _ in range(n_runs))]:
        adata.obs[["time", "died"]] = outcome[order][patient]
        runs.append(analyse(adata, sample_key="sample_id", measure=measure))
    print(runs[0][[*TRIPLET, "estimate", "pvalue", "qvalue"]].head(5).to_string())
    report("MIBI, shuffled outcomes", runs[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--mibi", help="shuffle this cohort's outcomes, in place of the simulations")
    parser.add_argument("--measure", default="intensity", help="'counts' rounds 20 times MIBI's intensities")
    args = parser.parse_args()
    if args.mibi:
        shuffled_mibi(args.mibi, args.runs, args.measure)
    else:
        simulated_nulls(args.runs)
        planted(3)


if __name__ == "__main__":
    main()
