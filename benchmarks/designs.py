"""Null rejection, interval coverage and recovery of planted effects for each study design.

    python benchmarks/designs.py [--seeds N] [DESIGN ...]

Every cohort has patient shifts, flat responses, spatial fields and slopes that vary between patients.
"""

import argparse

import pandas as pd
from truth import NUISANCE, analyse, with_truth

import spide_scverse as spide

COHORT = {"n_cells": 1000, "n_types": 4, "n_genes": 200, "n_pooled": 30, "n_condition": 30, **NUISANCE}
PAIRED = {"design": "paired", "n_samples": 8, "slope_variation": 0.12}
# The simulator's arguments, then the fit's.
DESIGNS = {
    "two groups": ({}, {}),
    "three sections per patient": ({"n_sections": 3, "n_cells": 400}, {}),
    "three conditions": ({"design": "three_groups", "n_samples": 18}, {"reference": "control"}),
    "continuous": ({"design": "continuous"}, {}),
    "paired": (PAIRED, {}),
    "paired, pairing ignored": (PAIRED, {"sample_key": "section"}),
    "difference of differences": ({"design": "paired_groups"}, {"interaction": "group"}),
    "patient covariates": ({"n_samples": 20, "covariate_effect": 0.2}, {"covariates": ["age", "slide", "area"]}),
    "cell covariates": ({"subtype_effect": 1}, {"covariates": ["area", "subtype"]}),
    "within subtypes": ({"subtype_effect": 1}, {"within": "subtype"}),
}


def measure(rows):
    null, planted = rows[rows["truth"] == 0], rows[rows["truth"] != 0]
    covered = (rows["ci_low"] <= rows["truth"]) & (rows["truth"] <= rows["ci_high"])
    called = rows["qvalue"] <= 0.05
    return {
        "null rejection": (null["pvalue"] < 0.05).mean(),
        "coverage": covered.mean(),
        "coverage, planted": covered[planted.index].mean(),
        "estimate / truth": (planted["estimate"] / planted["truth"]).mean(),
        "recall": called[planted.index].mean(),
        "FDP": called[null.index].sum() / max(called.sum(), 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("designs", nargs="*", help=", ".join(DESIGNS))
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    figures = {}
    for name in args.designs or DESIGNS:
        simulated, fitted = DESIGNS[name]
        cohorts = (spide.datasets.simulate(**COHORT | simulated, rng=seed) for seed in range(args.seeds))
        rows = pd.concat([with_truth(analyse(cohort, **fitted)) for cohort in cohorts], ignore_index=True)
        figures |= {(name, test): measure(part) for test, part in rows.groupby("test")}
    print(pd.DataFrame(figures).T.round(3).to_string())


if __name__ == "__main__":
    main()
