"""Find many triplets in the record of a fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, middle
from spide_scverse._data.checks.arguments import one_bandwidth
from spide_scverse._data.obs import text
from spide_scverse._messages import listed, require_known
from spide_scverse._model import Fit

type Triplets = pd.DataFrame | Sequence[tuple[Any, Any, Any]]
TRIPLET = ["gene", "index_type", "niche_type"]


def read_triplets(given: Triplets) -> pd.DataFrame:
    """A table with its labels as text."""
    if not isinstance(given, pd.DataFrame):
        rows = list(given)
        if any(np.shape(row) != (3,) for row in rows):
            raise ValueError(
                "`triplets` must be a table such as `get.results` gives, or a list of (gene, index, niche)."
            )
        given = pd.DataFrame(rows, columns=TRIPLET, dtype=object)
    if missing := [name for name in TRIPLET if name not in given]:
        raise ValueError(f"`triplets` lacks {listed(missing)}. Pass rows of the condition or the pooled test.")
    return given.assign(**{name: given[name].astype(object).map(text).astype(str) for name in TRIPLET})


def locate(fit: Fit, table: pd.DataFrame) -> tuple[Array, Array, Array]:
    """The row, niche and bandwidth of each triplet. Its `sigma` may be missing where there is no choice."""
    require_known(table["index_type"].unique(), fit.index_names, "triplets", "the fitted index types")
    require_known(table["niche_type"].unique(), fit.niche_names, "triplets", "the niche types")
    row, bandwidth = np.zeros(len(table), int), np.full(len(table), middle(fit.sigmas.tolist()))
    for name, own in table.groupby("index_type").indices.items():
        fitted = np.flatnonzero(fit.genes.index == fit.index_names.index(str(name)))
        genes, wanted = pd.Index(fit.gene_names)[fit.genes.gene[fitted]], pd.Index(table["gene"].iloc[own])
        require_known(wanted.unique(), genes, "triplets", f"the genes fitted in {name!r} (see `get.excluded`)")
        row[own] = fitted[genes.get_indexer(wanted)]
    niche = pd.Index(fit.niche_names).get_indexer(pd.Index(table["niche_type"]))
    sigmas, which = np.unique(table["sigma"].to_numpy(float)[fit.has_bandwidth[niche]], return_inverse=True)
    found = [one_bandwidth(None if np.isnan(sigma) else sigma, fit.sigmas) for sigma in sigmas]
    bandwidth[fit.has_bandwidth[niche]] = np.array(found, int)[which]
    return row, niche, bandwidth
