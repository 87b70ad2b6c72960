"""The table of what was left out, each with its reason."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array
from spide_scverse._model import Exclusion, Fit, FitInfo, Status

COLUMNS = ["kind", "name", "index_type", "niche_type", "contrast", "n_cells", "reason"]
MOSTLY_LEAKED = "almost no counts of its own: they leaked in from other types"
FEW_IN_SPOTS = "the type holds too few of its counts, or too few spots have it"
REASONS = {
    Status.CONSTANT_NICHE: "the niche does not vary",
    Status.EMPTY_ARM: "an arm has fewer than two patients with both types",
    Status.NOT_ESTIMABLE: "the data do not determine the slope",
    Status.FEW_DF: "fewer than {} degrees of freedom: too few patients carry the estimate",
}


def left_out(exclusions: Sequence[Exclusion], *others: pd.DataFrame) -> pd.DataFrame:
    """With categorical labels, which can be stored."""
    listed = pd.DataFrame([vars(one) for one in exclusions])
    parts = [part.dropna(axis=1, how="all") for part in (listed, *others) if len(part)]
    table = (pd.concat(parts, ignore_index=True) if parts else listed).reindex(columns=COLUMNS)
    texts = {
        name: pd.Categorical(table[name].astype(object), pd.Index(table[name].dropna().unique(), object))
        for name in COLUMNS
    }
    return table.assign(**texts | {"n_cells": table["n_cells"].astype("Int64")})


def untested(fit: Fit, asked: Array) -> Iterator[pd.DataFrame]:
    """Those of the `asked` genes (a mask) that have no fit, and the triplets that have no test."""
    names = np.array(fit.gene_names, object)
    for number, index_type in compress(enumerate(fit.index_names), fit.index_reported):
        rows = (fit.genes.index == number) & fit.genes.reported
        reasons = {
            FEW_IN_SPOTS if fit.has_spots else "detected in too few cells": np.setdiff1d(
                np.flatnonzero(asked), fit.genes.gene[rows]
            ),
            MOSTLY_LEAKED: fit.genes.gene[rows & fit.is_mostly_leaked],
            "the fit did not converge": fit.genes.gene[rows & ~fit.is_mostly_leaked & ~fit.genes.converged.any(1)],
        }
        for reason, genes in reasons.items():
            yield pd.DataFrame({"name": names[genes]}).assign(kind="gene", index_type=index_type, reason=reason)
    yield from _triplets(fit)


def all_left_out(fit: Fit, info: FitInfo, min_samples: int) -> pd.DataFrame:
    """What the fit and its tests left out."""
    too_few = [
        Exclusion("index type", f"{n} patients contribute; min_samples in `tl.test` is {min_samples}", name, name)
        for name, n in zip(fit.index_names, fit.n_contributing, strict=True)
        if n < min_samples
    ]
    return left_out(info.exclusions + too_few, *untested(fit, fit.asked(info.settings.genes)), _untested_responses(fit))


def _untested_responses(fit: Fit) -> pd.DataFrame:
    row, contrast = np.nonzero(np.isnan(fit.celltype.estimate) & (fit.genes.reported & ~fit.is_mostly_leaked)[:, None])
    responses = _named(fit, row).assign(contrast=fit.contrasts["contrast"].to_numpy(object)[1 + contrast])
    return responses.assign(kind="flat response", reason="too few patients carry the estimate")


def _triplets(fit: Fit) -> Iterator[pd.DataFrame]:
    """Those tested at no bandwidth, with the reason at the bandwidth that got furthest."""
    for contrast, name in enumerate(fit.contrasts["contrast"]):
        statuses = np.stack([fit.status(contrast, bandwidth) for bandwidth in range(len(fit.sigmas))])
        nowhere = (statuses != Status.TESTED).all(0) & fit.genes.reported[:, None] & fit.niche_reported
        for status, reason in REASONS.items():
            row, niche = np.nonzero(nowhere & (statuses.max(0) == status))
            triplets = _named(fit, row).assign(niche_type=np.array(fit.niche_names, object)[niche])
            yield triplets.assign(kind="triplet", contrast=name, reason=reason.format(fit.rules.min_df))


def _named(fit: Fit, row: Array) -> pd.DataFrame:
    genes, types = np.array(fit.gene_names, object), np.array(fit.index_names, object)
    return pd.DataFrame({"name": genes[fit.genes.gene[row]], "index_type": types[fit.genes.index[row]]})
