from collections.abc import Iterator

import numpy as np
import pandas as pd

from spide_scverse._data import store
from spide_scverse._data.counts import is_gene
from spide_scverse._data.table import Data, resolve_table
from spide_scverse._fit.cohort import Settings
from spide_scverse._fit.record import Exclusion, Fit, Status

COLUMNS = ["kind", "name", "index_type", "niche_type", "contrast", "n_cells", "reason"]
REASONS = {
    Status.CONSTANT_NICHE: "the niche does not vary within sections",
    Status.EMPTY_ARM: "an arm has fewer than two patients with both types",
    Status.NOT_ESTIMABLE: "the data do not determine the slope",
    Status.FEW_DF: "fewer than 2 degrees of freedom: too few patients carry the estimate",
}


def excluded(data: Data, *, table_key: str | None = None, key: str = "spide") -> pd.DataFrame:
    """Everything that was left out, each with its reason.

    What `index=`, `niche=` and `genes=` did not ask for is not listed, nor is a type's own niche.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.fit` has run.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    From `uns[key]`: the `kind` (`"cells"`, `"patient"`, `"index type"`, `"gene"` or `"triplet"`), its `name`, where it
    was left out (`index_type`, `niche_type` and `contrast`; NaN for everywhere), `n_cells` and the `reason`.

    Examples
    --------
    >>> reasons = spide.get.excluded(adata).value_counts(["kind", "reason"])
    """
    adata = resolve_table(data, table_key)
    info, fit = store.read_fit_info(adata, key), store.read_fit(adata, key)
    min_samples = store.read_results(adata, key).min_samples if store.is_tested(adata, key) else 0
    untested = [
        Exclusion("index type", f"{n} patients contribute; min_samples in `tl.test` is {min_samples}", name, name)
        for name, n in zip(fit.index_names, fit.patients(fit.index.n_cells > 0), strict=True)
        if n < min_samples
    ]
    listed = pd.DataFrame(info.exclusions + untested, columns=list(Exclusion._fields))
    parts = [
        part.dropna(axis=1, how="all") for part in (listed, *_genes(fit, info.settings), *_triplets(fit)) if len(part)
    ]
    table = (pd.concat(parts, ignore_index=True) if parts else listed).reindex(columns=COLUMNS)
    return table.astype(dict.fromkeys(COLUMNS, object) | {"n_cells": "Int64"})


def _genes(fit: Fit, settings: Settings) -> Iterator[pd.DataFrame]:
    names = np.array(fit.gene_names, object)
    asked = is_gene(fit.gene_names) if settings.genes is None else np.isin(names, settings.genes)
    for number, index_type in enumerate(fit.index_names):
        rows = (fit.genes.index == number) & fit.genes.reported
        reasons = {
            "detected in too few cells": np.setdiff1d(np.flatnonzero(asked), fit.genes.gene[rows]),
            "the fit did not converge": fit.genes.gene[rows & ~fit.genes.converged.any(1)],
        }
        for reason, genes in reasons.items():
            yield pd.DataFrame({"name": names[genes]}).assign(kind="gene", index_type=index_type, reason=reason)


def _triplets(fit: Fit) -> Iterator[pd.DataFrame]:
    """Those tested at no bandwidth, with the reason at the bandwidth that got furthest."""
    for contrast, name in enumerate(fit.contrasts["contrast"]):
        statuses = np.stack([fit.status(contrast, bandwidth) for bandwidth in range(len(fit.sigmas))])
        untested = (statuses != Status.TESTED).all(0) & fit.genes.reported[:, None] & fit.niche_reported
        for status, reason in REASONS.items():
            row, niche = np.nonzero(untested & (statuses.max(0) == status))
            triplets = {
                "name": np.array(fit.gene_names, object)[fit.genes.gene[row]],
                "index_type": np.array(fit.index_names, object)[fit.genes.index[row]],
                "niche_type": np.array(fit.niche_names, object)[niche],
            }
            yield pd.DataFrame(triplets).assign(kind="triplet", contrast=name, reason=reason)
