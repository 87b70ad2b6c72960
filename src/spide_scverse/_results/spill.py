"""The doubt that imperfect weights leave in what is said of one type within spots. All patients share it."""

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._model import Estimates, Fit, of_kind

# The SD of what a clear effect gives the gene's other types, per their ratio of its counts; and its other niches.
TO_OTHER_TYPES, TO_OTHER_NICHES = 0.1, 0.15
# The niches sum to a whole, so with few types each says much about the others. They share this much between them.
TO_ALL_NICHES = 0.9
CLEAR_ERRORS = 3
# The SD of the effect that another type's counts give, for each time over that it expresses the gene.
FROM_BRIGHTER_TYPES = 0.02


def spill_variance(fit: Fit, found: Estimates, from_levels: bool) -> Array:
    """For estimates (rows, niches); zero for cells. What spills `from_levels` cancels between conditions' slopes."""
    if not fit.has_spots:
        return np.zeros(found.estimate.shape)
    genes, share = fit.genes, fit.type_share[:, None]
    clear = np.fmax(found.estimate**2 - CLEAR_ERRORS**2 * np.maximum(found.model_variance, found.variance), 0)
    in_gene = np.zeros((len(fit.gene_names), clear.shape[1]))
    np.add.at(in_gene, genes.gene, clear * share**2)
    variance = TO_OTHER_TYPES**2 * (in_gene[genes.gene] / share**2 - clear).clip(0)
    variance += max(TO_OTHER_NICHES, TO_ALL_NICHES / len(of_kind(fit.niches, "type"))) ** 2 * (
        clear.sum(1, keepdims=True) - clear
    )
    if from_levels:
        variance += (FROM_BRIGHTER_TYPES * (fit.relative_levels.max(1, keepdims=True) - 1)) ** 2
    return variance
