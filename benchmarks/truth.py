"""Run the analysis on a simulated cohort, and set its results beside the truth."""

import pandas as pd

import spide_scverse as spide

NUISANCE = {"patient_shift": 0.3, "flat_response": 0.7, "spatial_field": 0.2, "slope_variation": 0.05}
TRIPLET = ["gene", "index_type", "niche_type", "contrast"]


def analyse(adata, sigma=30, **fit):
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=sigma)
    spide.tl.fit(adata, **{"sample_key": "patient", "condition": "condition", "progress": False} | fit)
    spide.tl.test(adata)
    return adata


def with_truth(adata):
    """The rows of both tests, with the true `estimate` as `truth`."""
    tables = [spide.get.results(adata, test=test).assign(test=test) for test in ("condition", "pooled")]
    truth = adata.uns["truth"].set_index(TRIPLET)["estimate"].rename("truth")
    return pd.concat(tables, ignore_index=True).join(truth, on=TRIPLET).fillna({"truth": 0})
