from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from spide_scverse._data import store
from spide_scverse._data.table import Data, resolve_table
from spide_scverse._fit.losses import lost_responses, lost_triplets
from spide_scverse._fit.record import Fit
from spide_scverse._messages import listed

FDR = 0.05
POWER = 0.8
MIN_BALANCE = 0.5
MIN_ARM = 3


class Summary(pd.DataFrame):
    """A DataFrame that shows `attrs["notes"]` above itself, and all its columns."""

    def __repr__(self) -> str:
        return "\n".join([*self.attrs["notes"], "", self.to_string(float_format="{:.2f}".format, sparsify=True)])

    def _repr_html_(self) -> str:
        notes = "<br>".join(escape(note) for note in self.attrs["notes"])
        return f"<p>{notes}</p>{self.to_html(float_format='{:.2f}'.format)}"


def summary(data: Data, *, table_key: str | None = None, key: str = "spide") -> pd.DataFrame:
    """The analysis on one screen.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.test` has run.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    From `uns[key]`, a row per contrast and index type, shown below the notes in its `attrs["notes"]`:

    - `n_cells`, `n_samples`, `n_reference`, `n_other`: the cells and patients that contribute, in all and in any arms.
    - `imbalanced`: an arm has fewer than 3 patients, or at most half as many as the other.
    - `share_tested`: of the triplets asked for.
    - `n_calls`, `n_suspect`: triplets with a q-value of at most 0.05, and those of them that leakage could explain.
    - `lambda`: at the bandwidth where it is furthest from 1.
    - `detectable_log2fc`: the `log2fc` that the median triplet would need to be called 4 times in 5.

    Examples
    --------
    >>> overview = spide.get.summary(adata)
    """
    adata = resolve_table(data, table_key)
    results, fit, info = store.read_results(adata, key), store.read_fit(adata, key), store.read_fit_info(adata, key)
    n_genes = int(fit.asked(info.settings.genes).sum())
    rows = [row for contrast in range(len(fit.contrasts)) for row in _rows(fit, results, contrast, n_genes)]
    of_arms = [] if fit.contrasts["has_arms"].any() else ["n_reference", "n_other", "imbalanced"]
    table = Summary(pd.DataFrame(rows).set_index(["contrast", "index_type"]).drop(columns=of_arms))
    table.attrs["notes"] = [*_notes(fit, info), *store.read_niche_info(adata, key).notes, *info.notes]
    min_samples = results.options.min_samples
    table.attrs["notes"] += [*lost_triplets(fit, min_samples), *lost_responses(fit, min_samples)]
    for calibration in store.read_calibrations(adata, key).values():
        table.attrs["notes"] += [
            f"Under the {row.null} null, {row.runs_with_calls} of {row.n_runs} runs made a call ({row.contrast})."
            for row in calibration.table.drop_duplicates("contrast").itertuples()
        ]
    return table


def _rows(fit: Fit, results: store.Results, contrast: int, n_genes: int) -> Iterator[dict[str, Any]]:
    test, name, has_arms = fit.contrasts[["test", "contrast", "has_arms"]].iloc[contrast]
    triplets, inflation = (
        table[table["contrast"] == name] for table in (results.tables[test]["triplet"], results.inflation[test])
    )
    # Benjamini-Hochberg's threshold for one more call.
    threshold = FDR * ((triplets["qvalue"] <= FDR).sum() + 1) / max(len(triplets), 2)
    # The interval is wider than normal where the variance is uncertain, and so is the threshold.
    half_width = (triplets["ci_high"] - triplets["ci_low"]) / 2
    error = np.maximum(triplets["se"], half_width / -ndtri(0.025 / len(fit.sigmas)))
    detectable = (ndtri(POWER) - ndtri(threshold / 2)) * error * triplets["log2fc"] / triplets["estimate"]
    fitted = fit.index.n_cells > 0
    arms = [fit.patients(fitted & arm) for arm in fit.arms[contrast]]
    for index, index_type in enumerate(fit.index_names):
        own = triplets["index_type"] == index_type
        lambdas = inflation["lambda"][inflation["index_type"] == index_type].dropna()
        n_niches = np.delete(fit.niche_reported, fit.index.own_niche[index]).sum()
        sizes = sorted(arm[index] for arm in arms)
        yield {
            "contrast": name,
            "index_type": index_type,
            "n_cells": fit.index.n_cells[index].sum(),
            "n_samples": fit.patients(fitted[[index]])[0],
            "n_reference": arms[0][index],
            "n_other": arms[1][index],
            "imbalanced": bool(has_arms and (sizes[0] < MIN_ARM or sizes[0] <= MIN_BALANCE * sizes[1])),
            "share_tested": own.sum() / max(n_genes * n_niches, 1),
            "n_calls": (triplets["qvalue"][own] <= FDR).sum(),
            "n_suspect": (triplets["leak_suspect"] & (triplets["qvalue"] <= FDR))[own].sum(),
            "lambda": max(lambdas, key=lambda value: abs(value - 1), default=np.nan),
            "detectable_log2fc": detectable[own].dropna().median(),
        }


def _notes(fit: Fit, info: store.FitInfo) -> Iterator[str]:
    settings, patients = info.settings, fit.units.groupby("condition", observed=True)["sample"].nunique()
    arms = ", ".join(f"{n} {level}" for level, n in patients.items())
    yield (
        f"The replicates are the {fit.units['sample'].nunique()} levels of {settings.sample_key!r}"
        f"{f' ({arms})' if fit.contrasts['has_arms'].any() else ''}. "
        f"Method: {settings.method}. Bandwidths: {', '.join(f'{sigma:g}' for sigma in fit.sigmas)} µm."
    )
    arm = fit.units["condition"] if fit.contrasts["has_arms"].any() else ["all"] * len(fit.units)
    totals = pd.DataFrame(
        {"leaked": (fit.index.leak_rate * fit.index.n_cells).sum(0), "cells": fit.index.n_cells.sum(0)}
    )
    by_arm = totals.groupby(np.asarray(arm)).sum()
    rates = ", ".join(f"{rate:.3f} in {level}" for level, rate in (by_arm["leaked"] / by_arm["cells"]).items())
    yield f"Leakage rate: {rates}." if settings.leakage and not settings.is_linear else "Leakage is not modelled."
    if settings.method == "mixed":
        yield "method='mixed' takes cells for independent. Check it with `tl.calibrate` before you trust a call."
    everywhere = [left for left in info.exclusions if left.index_type is None or left.kind == "index type"]
    n_cells = sum(left.n_cells or 0 for left in everywhere if left.kind == "cells")
    parts = [f"{n_cells:,} cells"] if n_cells else []
    plurals = {"patient": "patients", "index type": "index types", "gene": "features, in some sections or all,"}
    for kind, plural in plurals.items():
        if names := [left.name for left in everywhere if left.kind == kind]:
            parts.append(f"{plural} {listed(names, 4)}")
    if parts:
        yield f"Left out (see `get.excluded`): {'; '.join(parts)}."
