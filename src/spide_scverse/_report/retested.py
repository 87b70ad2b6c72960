"""What `tl.sensitivity` found, beside the calls that it retested."""

import json
from typing import Any

import pandas as pd
from anndata import AnnData

from spide_scverse import get
from spide_scverse._data.stored import store
from spide_scverse._report.contents import TRIPLET

type Tables = dict[str, pd.DataFrame]
OUTCOMES = ["holds", "shrinks", "uncertain", "untested"]


def stored_checks(adata: AnnData, key: str) -> Tables:
    """By test, a row for each check of each call."""
    if not store.has(adata, key, "sensitivity"):
        return {}
    tests = json.loads(store.read_answer(adata, key, "sensitivity").arguments)["test"]
    return {test: table for test in tests if len(table := get.sensitivity(adata, test=test, key=key))}


def with_verdicts(table: pd.DataFrame, checks: pd.DataFrame) -> pd.DataFrame:
    """`survives` and `fails` are missing for a row that was not retested."""
    failed = checks[~checks["survives"] & (checks["kind"] != "bandwidth")]
    reasons = failed["check"].astype(str) + " (" + failed["outcome"].astype(str) + ")"
    fails = reasons.groupby([failed[name] for name in TRIPLET]).agg("; ".join).rename("fails")
    verdicts = checks[TRIPLET].drop_duplicates().join(fails, on=TRIPLET)
    verdicts["survives"] = verdicts["fails"].isna().map({True: "yes", False: "no"})
    return table.merge(verdicts.astype(table.dtypes[TRIPLET].to_dict()), "left", TRIPLET)


def outcomes(calls: pd.DataFrame, checks: pd.DataFrame) -> dict[str, Any]:
    """Of the calls that the report shows: how many were retested and survive, and each check's outcomes."""
    own = checks.merge(calls[TRIPLET])
    counts = own.groupby("check", sort=False)["outcome"].value_counts().unstack(fill_value=0, sort=False)
    return {
        "n_retested": calls["survives"].count(),
        "n_surviving": (calls["survives"] == "yes").sum(),
        "table": counts.reindex(columns=OUTCOMES, fill_value=0).reset_index(),
    }
