"""The part of a slope on a ligand that the sender's own cells have too.

A patch of hypoxia or inflammation moves a ligand in the senders, and other genes in every cell there. That is no
signal from one type to another, and it shows as the same slope in the senders themselves.
"""

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._model import MAX_MODEL_VARIANCE, Fit

# The senders' slope begins to count where both are the first number of errors from zero, and in full from the second.
CLEAR_SLOPE = (2, 3)


def slopes_in_senders(fit: Fit, row: Array, contrast: int, bandwidth: int, niche: Array) -> tuple[Array, Array]:
    """For some triplets, that part and its variance, on their own scale. Both are zero where it is not clear."""
    genes, sd = fit.genes, fit.index.niche_sd[:, bandwidth]
    n_cells = fit.own_niches * fit.index.n_cells.sum(1)[:, None]
    row_of = np.full((len(fit.index_names), len(fit.gene_names)), -1)
    row_of[genes.index, genes.gene] = np.where(fit.is_mostly_leaked, -1, np.arange(len(genes.gene)))
    sender = n_cells.argmax(0)[niche]
    in_sender = row_of[sender, genes.gene[row]]
    own, theirs = (genes.at(rows, contrast, bandwidth, niche) for rows in (row, in_sender))
    variance = np.maximum(theirs.model_variance, theirs.variance)
    is_known = n_cells.any(0)[niche] & (in_sender >= 0) & (variance > 0) & (variance < MAX_MODEL_VARIANCE)
    slope, variance = np.where(is_known, theirs.estimate, 0), np.where(is_known, variance, 1)
    own_errors = own.estimate / np.sqrt(np.maximum(own.model_variance, own.variance))
    errors = np.minimum(abs(own_errors), np.sign(own_errors) * slope / np.sqrt(variance))
    share = np.interp(errors, CLEAR_SLOPE, (0, 1)) * sd[genes.index[row], niche] / sd[sender, niche].clip(1e-9)
    return share * slope, share**2 * variance
