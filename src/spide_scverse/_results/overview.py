"""The analysis on one screen."""

from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from spide_scverse._messages import listed
from spide_scverse._model import Calibration, Fit, FitInfo, Note, Results
from spide_scverse._results.columns import FDR
from spide_scverse._results.losses import lost_responses, lost_triplets

# The usual aim of a study's design.
POWER = 0.8
# A smaller arm than this, or than this share of the other, is worth a reader's notice.
MIN_ARM, MIN_BALANCE = 3, 0.5


def overview_table(fit: Fit, info: FitInfo, results: Results) -> pd.DataFrame:
    n_genes = int(fit.asked(info.settings.genes).sum())
    rows = [row for contrast in range(len(fit.contrasts)) for row in _rows(fit, results, contrast, n_genes)]
    of_arms = [] if fit.contrasts["has_arms"].any() else ["n_reference", "n_other", "imbalanced"]
    return pd.DataFrame(rows).set_index(["contrast", "index_type"]).drop(columns=of_arms)


def overview_notes(
    fit: Fit, info: FitInfo, results: Results, notes: list[Note], calibrations: Iterable[Calibration]
) -> Iterator[str]:
    yield from _about_the_fit(fit, info)
    yield from map(str, notes)
    yield from lost_triplets(fit, results.options.min_samples)
    yield from lost_responses(fit, results.options.min_samples)
    for calibration in calibrations:
        for row in calibration.table.drop_duplicates("contrast").itertuples():
            yield f"Under the {row.null} null, {row.runs_with_calls} of {row.n_runs} runs made a call ({row.contrast})."


def _rows(fit: Fit, results: Results, contrast: int, n_genes: int) -> Iterator[dict[str, Any]]:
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
    for index, index_type in compress(enumerate(fit.index_names), fit.index_reported):
        own = triplets["index_type"] == index_type
        lambdas = inflation["lambda"][inflation["index_type"] == index_type].dropna()
        n_niches = (fit.niche_reported & ~fit.own_niches[index]).sum()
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


def _about_the_fit(fit: Fit, info: FitInfo) -> Iterator[str]:
    settings, patients = info.settings, fit.units.groupby("condition", observed=True)["sample"].nunique()
    arms = ", ".join(f"{n} {level}" for level, n in patients.items())
    yield (
        f"The replicates are the {fit.units['sample'].nunique()} levels of {settings.sample_key!r}"
        f"{f' ({arms})' if fit.contrasts['has_arms'].any() else ''}. "
        f"Method: {settings.method}. Bandwidths: {', '.join(f'{sigma:g}' for sigma in fit.sigmas)} µm."
    )
    arm = fit.units["condition"] if fit.contrasts["has_arms"].any() else ["all"] * len(fit.units)
    totals = pd.DataFrame(
        {"leaked": (fit.index.leaked_share * fit.index.n_cells).sum(0), "cells": fit.index.n_cells.sum(0)}
    )
    by_arm = totals.groupby(np.asarray(arm)).sum()
    rates = ", ".join(f"{rate:.3f} in {level}" for level, rate in (by_arm["leaked"] / by_arm["cells"]).items())
    if fit.has_spots:
        yield "These are spots: `n_cells` sums a type's weights, and a type needs 5% of a gene's counts."
    else:
        what = "counts" if fit.units_of_genes is None else "intensity"
        yield f"Share of {what} leaked: {rates}." if fit.leakage.is_fitted else "Leakage is not modelled."
    if fit.rules.caution:
        yield fit.rules.caution
    everywhere = [left for left in info.exclusions if left.index_type is None or left.kind == "index type"]
    n_cells = sum(left.n_cells or 0 for left in everywhere if left.kind == "cells")
    parts = [f"{n_cells:,} {'spots' if fit.has_spots else 'cells'}"] if n_cells else []
    plurals = {
        "patient": "patients",
        "section": "sections, for a gradient,",
        "index type": "index types",
        "gene": "features, in some sections or all,",
    }
    for kind, plural in plurals.items():
        if names := dict.fromkeys(left.name for left in everywhere if left.kind == kind):
            parts.append(f"{plural} {listed(names, 4)}")
    if parts:
        yield f"Left out (see `get.excluded`): {'; '.join(parts)}."
