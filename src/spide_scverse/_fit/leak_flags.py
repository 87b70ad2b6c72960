"""How much of each estimate leaked transcripts could explain."""

from typing import Any

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, group_codes, members, membership
from spide_scverse._fit.record import Fit

# The correction is imperfect, so as much leakage again as was fitted may be left, and at least this rate.
MIN_PLAUSIBLE_RATE = 0.05
SUSPECT_SHARE = 0.5


def leak_columns(fit: Fit, row: Array, bandwidth: Array, niche: Array, estimate: Array, signed: bool) -> dict[str, Any]:
    """`marker_ratio`, `leak_source` and `leak_suspect` of some triplets, given their estimates per SD.

    A pooled slope is `signed`: only leakage in its own direction explains it. Either arm could leak more, so leakage in
    either direction explains a difference.
    """
    index, gene = fit.genes.index[row], fit.genes.gene[row]
    share, niche_share = _shares(fit.gene_totals), _shares(membership(fit.niche_of_type) @ fit.gene_totals)
    source, explained = np.zeros(len(row), int), np.zeros(len(row))
    for rows in members(group_codes(index, bandwidth, niche)):
        k, b, j = index[rows[0]], bandwidth[rows[0]], niche[rows[0]]
        rate = np.average(fit.index.leak_rate[k], weights=fit.index.n_cells[k])
        mean, shares = fit.genes.mean_count[row[rows]], share[:, gene[rows]].T
        own = np.maximum(mean - rate * shares @ fit.index.mean_reach[k], mean / 4)
        by_source = max(rate, MIN_PLAUSIBLE_RATE) * shares * fit.index.reach_slopes[k, b, :, j] / own[:, None]
        by_source *= np.sign(estimate[rows] if signed else by_source.sum(1))[:, None]
        explained[rows] = by_source.sum(1)
        source[rows] = np.where(by_source.max(1) > 0, by_source.argmax(1), -1)
    return {
        "marker_ratio": niche_share[niche, gene] / share[fit.index.cell_type[index], gene],
        "leak_source": pd.Categorical.from_codes(source, pd.Index(fit.type_names)),
        "leak_suspect": explained > SUSPECT_SHARE * np.abs(estimate),
    }


def _shares(totals: Array) -> Array:
    return totals / totals.sum(1, keepdims=True).clip(1)
