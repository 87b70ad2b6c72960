"""The power that `get.power` predicts from a small pilot, beside what simulated larger studies find.

    python benchmarks/planning.py [--pilots N] [--studies N] [SCENARIO ...]

Every cohort has patient shifts, flat responses, spatial fields and slopes that vary between patients. The pilots and
the studies are drawn apart, so even the abundances of their types differ by chance.
"""

import argparse

import numpy as np
import pandas as pd
from truth import NUISANCE, TRIPLET

import spide_scverse as spide

COHORT = {"n_cells": 800, "n_types": 4, "n_genes": 200, "n_pooled": 24, "n_condition": 48, "n_samples": 8, **NUISANCE}
LARGER = [{"n_samples": 16}, {"n_samples": 32}]
TISSUE = [{"n_samples": 16, "n_sections": 3}, {"n_samples": 16, "n_cells": 2400}, {"n_samples": 16, "n_cells": 400}]
# The simulator's arguments, the analysis's, and the studies' sizes.
SCENARIOS = {
    "small effects": ({"effect": 0.2}, {}, LARGER),
    "larger effects": ({"effect": 0.3}, {}, LARGER),
    "few effects": ({"effect": 0.25, "n_condition": 12, "one_sided": 0}, {}, LARGER),
    "more tissue": ({"effect": 0.2}, {}, TISSUE),
    "variable patients": ({"effect": 0.3, "slope_variation": 0.2}, {}, LARGER + TISSUE[:1]),
    "leakage": ({"effect": 0.3, "leakage": 0.1}, {}, LARGER),
    "four bandwidths": ({"effect": 0.25}, {"sigma": [10, 30, 50, 70]}, LARGER),
    "pooled test": ({"effect": 0.12, "n_pooled": 48, "n_condition": 0}, {}, LARGER),
    "paired": ({"effect": 0.2, "design": "paired", "n_samples": 4}, {}, [{"n_samples": 8}, {"n_samples": 16}]),
    "continuous": ({"effect": 0.2, "design": "continuous"}, {}, LARGER),
    "difference of differences": ({"effect": 0.3, "design": "paired_groups"}, {"interaction": "group"}, LARGER[:1]),
    "covariate": ({"effect": 0.3}, {"covariates": ["age"]}, LARGER),
    "sandwich": ({"effect": 0.3}, {"method": "sandwich"}, LARGER),
    "two-stage": ({"effect": 0.3}, {"method": "two_stage"}, LARGER),
    "mixed": ({"effect": 0.25}, {"method": "mixed", "random": "slope"}, LARGER[:1]),
    "intensities": (
        {"effect": 0.2, "measure": "intensity", "n_genes": 40, "n_pooled": 5, "n_condition": 20},
        {"measure": "intensity"},
        LARGER,
    ),
    "spots": ({"effect": 0.2, "spots": True, "n_cells": 400, "n_condition": 24}, {}, LARGER),
}


def is_spots(adata):
    return "proportions" in adata.obsm


def analyse(adata, sigma=30, **fit):
    typed = (
        {"proportions_key": "proportions", "sigma": 150}
        if is_spots(adata)
        else {"cluster_key": "cell_type", "sigma": sigma}
    )
    spide.tl.niches(adata, library_key="section", **typed)
    spide.tl.fit(adata, sample_key="patient", condition="condition", progress=False, **fit)
    spide.tl.test(adata)
    return adata


def planted(adata, test):
    """Whether each effect that was tested is called, and its true log2fc at the bandwidth where it acts."""
    truth = adata.uns["truth"].set_index(TRIPLET)["estimate_per_sd"].rename("truth")
    rows = (
        spide.get.results(adata, test=test, sigma=150 if is_spots(adata) else 30)
        .join(truth, on=TRIPLET, how="inner")
        .set_index(TRIPLET)
    )
    called = spide.get.results(adata, test=test).set_index(TRIPLET)["qvalue"] <= 0.05
    return rows.assign(called=called, size=abs(rows["truth"] * rows["log2fc"] / rows["estimate_per_sd"]))


def compare(simulated, fitted, sizes, n_pilots, n_studies):
    cohort = COHORT | simulated
    test = "condition" if cohort["n_condition"] else "pooled"
    pilots = [analyse(spide.datasets.simulate(**cohort, rng=seed), **fitted) for seed in range(n_pilots)]
    prevalence = cohort[f"n_{test}"] / len(spide.get.results(pilots[0], test=test))
    supposed = {"test": test, "prevalence": prevalence, "one_sided": cohort.get("one_sided", 0.5)}
    for size in sizes:
        studies = (spide.datasets.simulate(**cohort | size, rng=100 + seed) for seed in range(n_studies))
        rows = pd.concat([planted(analyse(study, **fitted), test) for study in studies])
        log2fc, found = rows["size"].mean(), rows["called"].mean()
        planned = {"n_cells": cohort["n_cells"]} | size
        predicted = np.array([spide.get.power(one, log2fc=log2fc, **planned, **supposed)["power"][0] for one in pilots])
        yield {
            "study": ", ".join(f"{name}={value}" for name, value in size.items()),
            "log2fc": log2fc,
            "effects": len(rows),
            "found": found,
            "predicted": predicted.mean(),
            "least": predicted.min(),
            "most": predicted.max(),
            "pilots within 0.1": (abs(predicted - found) <= 0.1).mean(),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--pilots", type=int, default=8)
    parser.add_argument("--studies", type=int, default=8)
    args = parser.parse_args()
    names = args.scenarios or SCENARIOS
    tables = {name: pd.DataFrame(compare(*SCENARIOS[name], args.pilots, args.studies)) for name in names}
    print(pd.concat(tables).droplevel(1).round(2).to_string())


if __name__ == "__main__":
    main()
