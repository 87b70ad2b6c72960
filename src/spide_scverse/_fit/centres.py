"""Take off each pair's typical gene: whatever moves the depth moves every gene."""

from dataclasses import replace

import numpy as np

from spide_scverse._arrays import Array, members, shares
from spide_scverse._cells.evidence import MIN_OWN_SHARE
from spide_scverse._model import Estimates, Fit, Status
from spide_scverse._run.threads import largest_first
from spide_scverse._stats.centring import explained_by, typical

# For spots. With fewer genes, the regression over them is held back, since a few that respond would steer it.
GENES_TO_UNMIX = 200
# Most of what the weights get wrong is the same under each condition.
BETWEEN_CONDITIONS = 0.2


def centred(fit: Fit, n_jobs: int, unmix: bool = False) -> Fit:
    """The record's arrays are changed in place. Spots can also be `unmix`ed of what follows the other types' levels."""
    genes = fit.genes
    variance = np.maximum(genes.model_variance, genes.variance)
    for contrast, bandwidth in np.ndindex(variance.shape[1:3]):
        variance[:, contrast, bandwidth][fit.status(contrast, bandwidth) != Status.TESTED] = np.nan

    profiles = _profiles(fit) if unmix and fit.has_spots else None

    def of_index_type(positions: Array) -> Array:
        rows = slice(positions[0], positions[-1] + 1)
        reference, background = genes.reference_slope[rows], genes.background[rows]
        if profiles is not None:
            own = profiles[rows] * min(background.sum() / GENES_TO_UNMIX, 1)
            _unmix(genes.at(rows, 0), variance[rows, 0], background, own)
            _unmix(genes.at(rows, slice(1, None)), variance[rows, 1:], background, own * BETWEEN_CONDITIONS)
            reference -= genes.correction[rows, :1] - genes.correction[rows, 1:] / 2
            flat = fit.celltype.at(rows)
            _unmix(flat, np.maximum(flat.model_variance, flat.variance), background, own * BETWEEN_CONDITIONS)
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


def _unmix(found: Estimates, variance: Array, background: Array, profiles: Array) -> None:
    """Transcripts that swap spots, and errors in the weights, move each gene by how much of it the other types have."""
    found.correction[:] = explained_by(profiles, found.estimate, variance, background)
    found.estimate[:] -= found.correction


def _profiles(fit: Fit) -> Array:
    """How each row's gene is spread over the types, in columns scaled to how far they could move an estimate.

    The ratios of levels are what theory asks for, but noisy where large, so they come with bounded forms.
    """
    ratios, spread = fit.relative_levels, shares(fit.gene_totals.T)[fit.genes.gene]
    return np.column_stack([0.05 * ratios, 0.2 * ratios / (1 + ratios), 0.5 * spread, 0.5 * fit.type_share**2])
