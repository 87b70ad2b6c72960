"""Bring a stored step from each format to the next. Each function returns a new entry, and changes none."""

import json
from typing import Any

import numpy as np
import pandas as pd

from spide_scverse._data.features import is_control_probe
from spide_scverse._data.obs import in_natural_order

Entry = dict[str, Any]


def _to_format_2(step: str, entry: Entry) -> Entry:
    if step == "calibrate":
        return {test: null | {"arguments": "{}"} for test, null in entry.items()}
    if "info" not in entry:
        return entry
    info = json.loads(entry["info"])
    info["notes"] = [{"kind": "text", "names": [text]} for text in info["notes"]]
    if step == "fit":
        return _fit_to_format_2(entry, info)
    niche_of_type = dict(zip(info["types"], info.pop("niche_of_type"), strict=True))
    info["niches"] = [
        {"name": name, "types": [counted for counted, niche in niche_of_type.items() if niche == number]}
        for number, name in enumerate(info["niches"])
    ]
    return {"info": json.dumps(info)}


def _fit_to_format_2(entry: Entry, info: Entry) -> Entry:
    units, index = entry["units"], entry["index"]
    names = "kind", "reason", "name", "index_type", "n_cells"
    info["exclusions"] = [dict(zip(names, row, strict=True)) for row in info["exclusions"]]
    has_arms = entry["contrasts"]["has_arms"].any()
    if has_arms:
        info["settings"] |= _references(entry, info["settings"]["interaction"] is not None)
    # Units were numbered by the categories' order at the time, which saving can change.
    labels = ["group", "condition", "sample"] if has_arms else ["sample"]
    order = np.lexsort([in_natural_order(pd.Categorical(units[name])).codes for name in labels])
    return entry | {
        "info": json.dumps(info | {"is_outdated": True}),
        "units": units.iloc[order].reset_index(drop=True),
        "arms": entry["arms"][..., order],
        "type_cells": entry["type_cells"][:, order],
        "index": index | {"n_cells": index["n_cells"][:, order], "leaked_share": index["leak_rate"][:, order]},
        "genes": _uncorrected(entry["genes"])
        | dict.fromkeys(["total", "leaked_share"], 0 * entry["genes"]["detected"]),
        "celltype": _uncorrected(entry["celltype"]),
        "overall": _uncorrected(entry["overall"]),
        "leakage": dict.fromkeys(["by_source", "by_type", "by_unit", "from_each"], np.empty(0))
        | {"is_fitted": entry["leakage"]},
        "is_gene": ~is_control_probe(entry["gene_names"]),
        "measured": np.ones((len(units), len(entry["gene_names"])), bool),
        "centring": np.array([8, 24]),
        "type_totals": entry["gene_totals"].sum(1),
    }


def _uncorrected(estimates: Entry) -> Entry:
    return estimates | dict.fromkeys(["correction", "correction_variance"], np.zeros_like(estimates["estimate"]))


def _references(fit: Entry, has_groups: bool) -> dict[str, str]:
    """Format 1 kept a default reference only in the first contrast's arms and name."""
    arm, name = fit["units"][fit["arms"][1, 0]], fit["contrasts"]["contrast"].iloc[1]
    if not has_groups:
        return {"reference": arm["condition"].iloc[0]}
    group = arm["group"].iloc[0]
    levels = (level for level in arm["condition"] if name.endswith(f" - {level}) in {group}"))
    return {"reference": max(levels, key=len), "interaction_reference": group}


def _to_format_3(step: str, entry: Entry) -> Entry:
    if step != "fit":
        return entry
    of_slopes, flat = (np.empty((*entry[name]["estimate"].shape, 0), np.int8) for name in ("genes", "celltype"))
    return entry | {"genes": entry["genes"] | {"errors": of_slopes}, "celltype_errors": flat}


MIGRATIONS = [_to_format_2, _to_format_3]
