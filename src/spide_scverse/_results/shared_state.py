"""The part of a slope on a ligand that the sender's own cells have too.

A patch of hypoxia or inflammation moves a ligand in the senders, and other genes in every cell there. That is no
signal from one type to another, and it shows as the same slope in the senders themselves.
"""

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._model import MAX_MODEL_VARIANCE, Fit

# The senders' slope begins to count where both are the first number of errors from zero, and in full from the second.
CLEAR_SLOPE = (2, 3)
# Between these shares of its triplets with such a slope, beyond one, a ligand comes to count as part of a programme.
PROGRAMME_SHARE = (0.001, 0.005)


def shared_slopes(fit: Fit, row: Array, contrast: int, bandwidth: int, niche: Array) -> tuple[Array, Array]:
    """For all the tested triplets of some ligands: that part, and its variance.

    Once a ligand is seen to be part of a programme, any gene may be, even one that the senders barely express. Its part
    then has the size of the others as a prior, which the senders' slope updates as far as it can.
    """
    own, counts = fit.genes.at(row, contrast, bandwidth, niche), fit.genes.background[row]
    slope, variance = _in_senders(fit, row, contrast, bandwidth, niche)
    own_errors = abs(own.estimate) / np.sqrt(np.maximum(own.model_variance, own.variance))
    both = np.minimum(own_errors, np.sign(own.estimate) * slope / np.sqrt(variance))
    shown, is_clear, is_known = np.interp(both, CLEAR_SLOPE, (0, 1)), both > CLEAR_SLOPE[1], np.isfinite(variance)

    sums = is_clear, is_known, is_clear * own.estimate**2
    n_clear, n_known, squares = (np.bincount(niche, values * counts)[niche] for values in sums)
    prior = squares / n_clear.clip(1)
    suspected = np.interp((n_clear - 1) / n_known.clip(1), PROGRAMME_SHARE, (0, 1))
    suspected *= np.interp(own_errors, CLEAR_SLOPE, (0, 1))
    updated = prior / (prior + variance)
    return (
        np.maximum(shown, suspected * updated * (both > 0)) * slope,
        np.maximum(shown**2 * np.where(is_known, variance, 0), suspected * prior * (1 - updated)),
    )


def _in_senders(fit: Fit, row: Array, contrast: int, bandwidth: int, niche: Array) -> tuple[Array, Array]:
    """The gene's slope in the sender's commonest type, on each triplet's scale; and its variance, or infinity."""
    genes, sd = fit.genes, fit.index.niche_sd[:, bandwidth]
    n_cells = fit.own_niches * fit.index.n_cells.sum(1)[:, None]
    row_of = np.full((len(fit.index_names), len(fit.gene_names)), -1)
    row_of[genes.index, genes.gene] = np.where(fit.is_mostly_leaked, -1, np.arange(len(genes.gene)))
    sender = n_cells.argmax(0)[niche]
    in_sender = row_of[sender, genes.gene[row]]
    found = genes.at(in_sender, contrast, bandwidth, niche)
    variance = np.maximum(found.model_variance, found.variance)
    is_known = n_cells.any(0)[niche] & (in_sender >= 0) & (variance > 0) & (variance < MAX_MODEL_VARIANCE)
    scale = sd[genes.index[row], niche] / sd[sender, niche].clip(1e-9)
    return np.where(is_known, scale * found.estimate, 0), np.where(is_known, scale**2 * variance, np.inf)
