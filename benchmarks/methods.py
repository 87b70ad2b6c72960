"""Every method's null rejection, recall, FDP and time, from 4 to 30 patients.

    python benchmarks/methods.py [--seeds N] [--data FOLDER] [PART ...]

The clean cohorts have patient intercepts and independent cells, 300 per patient. The realistic ones add spatial fields,
slopes that vary between patients, flat responses and leakage, with 1,000 cells per patient.
"""

import argparse
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import shapes
from truth import NUISANCE, analyse, with_truth

import spide_scverse as spide

METHODS = {
    "moderated": {},
    "sandwich": {"method": "sandwich"},
    "two_stage, ols": {"method": "two_stage"},
    "two_stage, nb": {"method": "two_stage", "stage1": "nb"},
    "mixed, none": {"method": "mixed", "random": "none"},
    "mixed, intercept": {"method": "mixed"},
    "mixed, intercept, between": {"method": "mixed", "df_method": "between"},
    "mixed, slope": {"method": "mixed", "random": "slope"},
}
PATIENTS = (4, 6, 12, 30)
COHORT = {"n_types": 3, "n_genes": 150, "n_pooled": 0, "n_condition": 40, "effect": (0.25, 0.35, 0.5)}
COHORTS = {"clean": {"n_cells": 300, "patient_shift": 0.3}, "realistic": {"n_cells": 1000, "leakage": 0.05, **NUISANCE}}


def calibration(args):
    for cohort, arguments in COHORTS.items():
        for n in PATIENTS:
            cohorts = [
                spide.datasets.simulate(**COHORT | arguments, n_samples=n, rng=seed) for seed in range(args.seeds)
            ]
            for name, fitted in METHODS.items():
                if n == 4 and name in ("moderated", "sandwich"):
                    continue
                rows = pd.concat([with_truth(analyse(adata, **fitted)) for adata in cohorts]).query(
                    "test == 'condition'"
                )
                flat = pd.concat([spide.get.results(adata, test="celltype")[["pvalue"]] for adata in cohorts])
                called, true = rows["qvalue"] <= 0.05, rows["truth"] != 0
                yield {
                    "cohort": cohort,
                    "patients": n,
                    "method": name,
                    "null rejection": (rows["pvalue"][~true] < 0.05).mean(),
                    "recall": (called & true).sum() / (args.seeds * COHORT["n_condition"]),
                    "FDP": (called & ~true).sum() / max(called.sum(), 1),
                    "flat null rejection": (flat["pvalue"] < 0.05).mean() if cohort == "clean" else np.nan,
                }


def gene_sets(args):
    """Random sets of null genes, which share six spatial programmes and each patient's depth; and one weak set."""
    weak = [f"gene_{number}" for number in range(30)]
    planted = pd.DataFrame({"gene": weak, "index_type": "type_0", "niche_type": "type_1"})
    for n in (6, 12, 30):
        tables, singly = [], 0
        for seed in range(args.seeds):
            adata = spide.datasets.simulate(
                n_samples=n,
                n_cells=1000,
                n_types=3,
                n_genes=300,
                triplets=planted,
                effect=0.35 / n**0.5,
                **NUISANCE,
                rng=seed,
            )
            rng = np.random.default_rng(seed)
            net = {
                number: rng.choice(adata.var_names[30:], rng.integers(10, 60), replace=False) for number in range(100)
            }
            spide.tl.gene_sets(analyse(adata), net=net | {"weak": weak}, progress=False)
            tables.append(spide.get.results(adata, test="gene_sets"))
            singly += spide.get.results(adata, fdr=0.05)["gene"].isin(weak).sum()
        rows = pd.concat(tables)
        affected = rows.eval("index_type == 'type_0' and niche_type == 'type_1'")
        null = rows[~affected & (rows["gene_set"] != "weak")]
        found = rows[affected].query("gene_set == 'weak' and test == 'condition'")
        yield {
            "patients": n,
            **(null["pvalue"] < 0.05).groupby(null["test"], observed=True).mean().add_suffix(" null rejection"),
            "weak genes called singly": singly / (30 * args.seeds),
            "weak set called": (found["qvalue"] <= 0.05).sum() / args.seeds,
        }


def between_patients(args):
    """The tests of levels, with nothing to find in them."""
    for n in (6, 12, 30):
        tables = []
        for seed in range(args.seeds):
            arguments = COHORT | COHORTS["realistic"] | {"n_condition": 0, "flat_response": 0}
            adata = analyse(spide.datasets.simulate(**arguments, n_samples=n, rng=seed))
            spide.tl.composition(adata, sample_key="patient", condition="condition", progress=False)
            for test in ("celltype", "overall", "composition"):
                tables.append(spide.get.results(adata, test=test)[["pvalue", "qvalue"]].assign(test=test, seed=seed))
        for test, rows in pd.concat(tables).groupby("test"):
            yield {
                "patients": n,
                "test": test,
                "null rejection": (rows["pvalue"] < 0.05).mean(),
                "runs with calls": rows.query("qvalue <= 0.05")["seed"].nunique(),
            }


def real_splits(args):
    """Random splits of real patients, whose protein intensities are far from normal."""
    if not args.data:
        return
    adata = ad.read_h5ad(args.data / "mibi_breast_20patients.h5ad")
    adata.X, patient = np.arcsinh(adata.to_df().to_numpy()), adata.obs["sample_id"].cat.codes
    for sigma in (30, (10, 30, 50)):
        spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=sigma)
        with_calls = 0
        for seed in range(30):
            adata.obs["arm"] = (np.random.default_rng(seed).permutation(patient.max() + 1) % 2)[patient]
            spide.tl.fit(adata, sample_key="sample_id", condition="arm", method="two_stage", progress=False)
            spide.tl.test(adata)
            with_calls += not spide.get.results(adata, fdr=0.05).empty
        yield {"sigma": sigma, "two_stage's splits of 30 with calls": with_calls}


def speed(_):
    """Each method's time over the default's, in alternating runs."""
    adata = analyse(shapes.cohort("standard"))
    for name, fitted in METHODS.items():
        ratios = [shapes.seconds(analyse, adata, **fitted) / shapes.seconds(analyse, adata) for _ in range(3)]
        yield {"method": name, "time": np.median(ratios)}


PARTS = {part.__name__: part for part in (calibration, gene_sets, between_patients, real_splits, speed)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Only .* were tested|Separate islands")
    for name in args.parts or PARTS:
        print(name, pd.DataFrame(PARTS[name](args)).round(3).to_string(index=False), "", sep="\n", flush=True)
