"""The doubt that imperfect weights leave in what is said of one type within spots. All patients share it."""

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._model import Estimates, Fit, of_kind

# The SD of what a clear effect gives the gene's other types, per their ratio of its counts; and its other niches.
TO_OTHER_TYPES, TO_OTHER_NICHES = 0.1, 0.15
# The niches sum to a whole, so with few types each says much about the others. They share this much between them.
TO_ALL_NICHES = 0.9
# A slope that all patients share shows more in some than in others, as their mix of types has it.
TO_CONDITIONS = 0.25
CLEAR_ERRORS = 3
# The SD of the effect that another type's counts give, for each time over that it expresses the gene.
FROM_BRIGHTER_TYPES = 0.02


def spill_in_slopes(fit: Fit, contrast: int, bandwidth: int) -> Array:
    """A variance for each triplet (rows, niches); zero for cells. That from the levels cancels between arms."""
    if not fit.has_spots:
        return np.zeros((len(fit.genes.gene), len(fit.niches)))
    clear = _clear_square(fit.genes.at(slice(None), contrast, bandwidth))
    to_niches = max(TO_OTHER_NICHES, TO_ALL_NICHES / len(of_kind(fit.niches, "type")))
    variance = _from_other_types(fit, clear) + to_niches**2 * (clear.sum(1, keepdims=True) - clear)
    if contrast:
        return variance + TO_CONDITIONS**2 * _clear_square(fit.genes.at(slice(None), 0, bandwidth))
    return variance + _from_levels(fit)


def spill_in_responses(fit: Fit) -> Array:
    """The same for the flat responses (rows, contrasts - 1)."""
    if not fit.has_spots:
        return np.zeros(fit.celltype.estimate.shape)
    return _from_other_types(fit, _clear_square(fit.celltype)) + _from_levels(fit)


def _clear_square(found: Estimates) -> Array:
    return np.fmax(found.estimate**2 - CLEAR_ERRORS**2 * np.maximum(found.model_variance, found.variance), 0)


def _from_other_types(fit: Fit, clear: Array) -> Array:
    gene, share, in_gene = fit.genes.gene, fit.type_share[:, None], np.zeros((len(fit.gene_names), clear.shape[1]))
    np.add.at(in_gene, gene, clear * share**2)
    return TO_OTHER_TYPES**2 * (in_gene[gene] / share**2 - clear).clip(0)


def _from_levels(fit: Fit) -> Array:
    return (FROM_BRIGHTER_TYPES * (fit.relative_levels.max(1, keepdims=True) - 1)) ** 2
