"""How much of each estimate leaked transcripts could explain."""

from typing import Any

import numpy as np

from spide_scverse._arrays import Array, chunks, labelled, members, shares
from spide_scverse._model.niche import counted_types
from spide_scverse._model.record import Fit
from spide_scverse._stats.markers import MIN_PLAUSIBLE_RATE, exposure

# Where the markers show a trend, leakage reaches beyond touching cells, and the fitted rate is no guide.
FAR_REACHING_RATE = 0.2
SUSPECT_SHARE = 0.5
ROWS_PER_CHUNK = 8192


def leak_columns(
    fit: Fit, contrast: int, row: Array, bandwidth: Array, niche: Array, estimate: Array
) -> dict[str, Any]:
    """`marker_ratio`, `leak_source` and `leak_suspect` of some triplets, given their estimates per SD.

    Only leakage in its own direction explains a pooled slope. Either arm could leak more, so leakage in either
    direction explains a difference.
    """
    source, explained = leaked_slopes(fit, contrast, row, bandwidth, niche, estimate)
    return {
        "marker_ratio": fit.marker_ratio[row, niche],
        "leak_source": labelled(source, fit.type_names),
        "leak_suspect": (np.abs(explained) if contrast else explained * np.sign(estimate))
        > SUSPECT_SHARE * np.abs(estimate),
    }


def leaked_slopes(
    fit: Fit, contrast: int, row: Array, bandwidth: Array, niche: Array, direction: Array
) -> tuple[Array, Array]:
    """The likeliest source of leakage in some `direction` (-1 for none), and the slope that all sources could give."""
    index, gene, share = fit.genes.index[row], fit.genes.gene[row], fit.gene_shares.T.copy()
    source, explained = np.zeros(len(row), int), np.zeros(len(row))
    for k, own_rows in enumerate(members(index)):
        rate = fit.index.leak_rate[k] @ fit.index.n_cells[k] / fit.index.n_cells[k].sum()
        for rows in (own_rows[part] for part in chunks(len(own_rows), ROWS_PER_CHUNK)):
            b, j, mean, in_types = bandwidth[rows], niche[rows], fit.genes.mean_count[row[rows]], share[gene[rows]]
            own, trend = (
                np.maximum(mean - rate * in_types @ fit.index.mean_reach[k], mean / 4),
                fit.marker_trend[contrast, b],
            )
            plausible = np.maximum(rate, np.where(trend, FAR_REACHING_RATE, MIN_PLAUSIBLE_RATE))
            far_reaching = abs(trend) * fit.index.niche_sd[k, b, j] * exposure(fit.marker_ratio[row[rows], j])
            by_source = (plausible / own)[:, None] * in_types * fit.index.reach_slopes[k, b, :, j]
            by_source += far_reaching[:, None] * shares(in_types * counted_types(fit.niches, fit.type_names).T[j])
            explained[rows] = by_source.sum(1)
            by_source *= np.sign((explained if contrast else direction)[rows, None])
            best = by_source.argmax(1)
            source[rows] = np.where(by_source[np.arange(len(best)), best] > 0, best, -1)
    return source, explained
