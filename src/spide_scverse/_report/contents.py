"""The tables that an analysis holds."""

import pandas as pd
from anndata import AnnData

from spide_scverse import get
from spide_scverse._data.stored import store

TRIPLET = ["gene", "index_type", "niche_type", "contrast"]
NICHE_TESTS = ("condition", "pooled")
TESTS = (*NICHE_TESTS, "celltype", "overall", *store.ANSWERS)


def result_tables(adata: AnnData, key: str) -> dict[str, pd.DataFrame]:
    """By test, with the study's own question first."""
    results = store.read_results(adata, key)
    held = [test for test in TESTS if test in results.tables or test in results.flat or store.has(adata, key, test)]
    return {test: get.results(adata, test=test, key=key) for test in held}
