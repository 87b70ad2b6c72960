"""Take off each pair's typical gene: whatever moves the depth moves every gene."""

from dataclasses import replace

import numpy as np

from spide_scverse._arrays import Array, members
from spide_scverse._cells.evidence import MIN_OWN_SHARE
from spide_scverse._model import Estimates, Fit, Status
from spide_scverse._run.threads import largest_first
from spide_scverse._stats.centring import explained_by, typical


def centred(fit: Fit, n_jobs: int, unmix: bool = False) -> Fit:
    """The record's arrays are changed in place. Spots can also be `unmix`ed of what follows the other types' levels."""
    genes = fit.genes
    variance = np.maximum(genes.model_variance, genes.variance)
    for contrast, bandwidth in np.ndindex(variance.shape[1:3]):
        variance[:, contrast, bandwidth][fit.status(contrast, bandwidth) != Status.TESTED] = np.nan

    def of_index_type(positions: Array) -> Array:
        rows = slice(positions[0], positions[-1] + 1)
        reference, background = genes.reference_slope[rows], genes.background[rows]
        if unmix and fit.has_spots:
            _unmix(genes.at(rows), variance[rows], background, fit.relative_levels[rows])
            reference -= genes.correction[rows, :1] - genes.correction[rows, 1:] / 2
            flat = fit.celltype.at(rows)
            _unmix(flat, np.maximum(flat.model_variance, flat.variance), background, fit.relative_levels[rows])
        reference -= typical(reference[background], variance[rows, 1:][background] / 2, fit.centring)
        return centre(genes.at(rows), variance[rows], background, genes.leaked_share[rows], fit.centring)

    return replace(fit, centre=np.stack(largest_first(of_index_type, members(genes.index), n_jobs)))


def centre(found: Estimates, variance: Array, background: Array, leaked_share: Array, fade: Array) -> Array:
    """Centre the estimates of some genes in place, with and without their correction. Returns the former's centre."""
    own = (1 - leaked_share).clip(MIN_OWN_SHARE).reshape(-1, *[1] * (variance.ndim - 1))
    mode = uncorrected_mode = typical(found.estimate[background], variance[background], fade)
    if leaked_share.any():
        uncorrected = (found.estimate + found.correction) * own
        uncorrected_mode = typical(uncorrected[background], (variance * own**2)[background], fade)
    found.correction[:] += mode - uncorrected_mode / own
    found.estimate[:] -= mode
    return mode


def _unmix(found: Estimates, variance: Array, background: Array, relative_levels: Array) -> None:
    """Transcripts that swap spots, and errors in the weights, move each gene by how much of it the other types have."""
    found.correction[:] = explained_by(relative_levels, found.estimate, variance, background)
    found.estimate[:] -= found.correction
