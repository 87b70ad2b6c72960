"""Small tables that sum up the large ones."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pandas as pd
from anndata import AnnData

from spide_scverse import get
from spide_scverse._data.stored import store
from spide_scverse._messages import listed
from spide_scverse._model import Fit

type Tables = dict[str, pd.DataFrame]
type Row = dict[str, Any]


def findings(tables: Tables, calls: Tables, fit: Fit, summary: pd.DataFrame) -> list[Row]:
    """Per test: how much was tested and called, and what a niche test could have found in each index type."""
    test_of = fit.contrasts.set_index("contrast")["test"]
    detectable = summary["detectable_log2fc"].abs().dropna()
    return [
        {
            "test": test,
            "n_tested": len(table),
            "n_calls": len(calls[test]),
            "by_contrast": calls[test]["contrast"].value_counts(sort=False).to_dict(),
            "n_suspect": calls[test]["leak_suspect"].sum() if "leak_suspect" in table else None,
            "detectable": [
                size for (name, _), size in zip(detectable.index, detectable, strict=True) if test_of[name] == test
            ],
        }
        for test, table in tables.items()
    ]


def by_type(summary: pd.DataFrame, calls: Tables) -> pd.DataFrame:
    """The summary, with the calls at the report's own false discovery rate."""
    found = pd.concat(calls.values()).astype({"contrast": object, "index_type": object})
    counts = found.groupby(["contrast", "index_type"])["leak_suspect"].agg(n_calls="size", n_suspect="sum")
    table = pd.DataFrame(summary).assign(**counts.reindex(summary.index, fill_value=0)).reset_index()
    arms = table.filter(["n_reference", "n_other"])
    return table.assign(**arms.mask((arms == 0).all(axis=1)))


def reasons(adata: AnnData, key: str, tests: list[str]) -> Iterator[Row]:
    """What each step left out, with a row for each reason."""
    for step in (None, *(test for test in tests if test in store.ANSWERS)):
        for (kind, reason), rows in get.excluded(adata, test=step, key=key).groupby(["kind", "reason"], sort=False):
            yield {
                "step": step,
                "kind": kind,
                "reason": reason,
                "count": rows["n_cells"].sum() if kind == "cells" else len(rows),
                "names": listed(rows["name"].dropna().unique(), 6),
                "types": listed(rows["index_type"].dropna().unique(), 4),
            }


def null_runs(adata: AnnData, key: str) -> Iterator[Row]:
    for calibration in store.read_calibrations(adata, key).values():
        for _, rows in calibration.table.query("by == 'index_type'").groupby("contrast", observed=True):
            yield {**rows.iloc[0], "low": rows["null_lambda"].min(), "high": rows["null_lambda"].max()}


def arguments(adata: AnnData, key: str) -> dict[str, str]:
    """What each step was given."""
    niches, settings = store.read_niche_info(adata, key), store.read_fit_info(adata, key).settings
    internal = ("types", "niches", "notes", "fingerprint")
    steps = {
        "niches": {name: value for name, value in vars(niches).items() if name not in internal},
        "fit": asdict(settings),
        "test": asdict(store.read_results(adata, key).options),
    }
    steps["niches"] |= {
        "merge": {one.name: one.types for one in niches.niches if one.kind == "type" and one.types != [one.name]},
        "ligands": [one.name for one in niches.niches if one.kind == "ligand"],
        "gradients": [one.name for one in niches.niches if one.kind == "gradient"],
    }
    for test, calibration in store.read_calibrations(adata, key).items():
        steps[f"calibrate ({test})"] = json.loads(calibration.arguments)
    for step in (*store.ANSWERS, "sensitivity"):
        if store.has(adata, key, step):
            steps[step] = json.loads(store.read_answer(adata, key, step).arguments)
    return {
        step: ", ".join(
            f"{'sigma' if name == 'sigmas' else name}={value!r}"
            for name, value in given.items()
            if value not in (None, [], {})
        )
        for step, given in steps.items()
    }
