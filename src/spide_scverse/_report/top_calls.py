"""The patients behind the strongest calls."""

import warnings
from typing import Any

import pandas as pd
from anndata import AnnData

from spide_scverse import get, pl
from spide_scverse._report.call_tables import strongest
from spide_scverse._report.pictures import drawn


def top_calls(adata: AnnData, key: str, calls: dict[str, pd.DataFrame], n: int, layer: str | None) -> dict[str, Any]:
    """The evidence for each test's calls or, where the counts cannot give it, the reason."""
    try:
        cards = {
            test: [_evidence(adata, key, call, layer) for call in strongest(rows, n).to_dict("records")]
            for test, rows in calls.items()
        }
    except ValueError as error:
        warnings.warn(f"The report does not draw the patients behind its top calls. {error}", stacklevel=4)
        return {"cards": {}, "problem": str(error)}
    return {"cards": {test: own for test, own in cards.items() if own}, "problem": None}


def _evidence(adata: AnnData, key: str, call: dict[Any, Any], layer: str | None) -> dict[str, Any]:
    triplet = {"gene": call["gene"], "index": call["index_type"], "niche": call["niche_type"]}
    triplet |= {"sigma": None if pd.isna(call["sigma"]) else call["sigma"], "layer": layer, "key": key}
    patients = get.slopes(adata, contrast=call["contrast"], **triplet).dropna(subset="estimate_without")
    kept = patients["estimate_without"] / call["estimate"]
    return call | {
        "weakest": patients.loc[kept.idxmin()].to_dict() if len(kept) else None,
        "pictures": [drawn(pl.triplet, adata, adjusted=False, **triplet), drawn(pl.slopes, adata, **triplet)],
    }
