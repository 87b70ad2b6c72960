"""Which slopes of a first look could lead to a call, and so get the exact algebra."""

import numpy as np
from scipy.special import ndtr, ndtri

from spide_scverse._arrays import Array
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._model import MAX_LEAKED_SHARE, Estimates
from spide_scverse._stats.fdr import benjamini_hochberg

# The most genes that chance alone sends on, as a share: for the pooled test, and for each contrast. Pooled effects are
# so common in tissue that weaker ones are called.
PASSED_BY_CHANCE = 0.015, 0.01
# The fewer effects there are, the stronger a call must be. So a slope must also pass the bar at which the pilot's would
# be called at this false discovery rate, or have the least p-value.
PILOT_FDR, LEAST_BAR = 0.5, 1e-4
# In a group, each ligand that goes on costs a pass over the cells, so it takes a slope of so many errors.
LIGAND_ERRORS = 4
# Per SD. One step from zero comes within a few percent of a smaller slope.
LARGE_SLOPE = 0.15


def promising(
    context: Context, genes: Genes, found: Estimates, is_unlike: Array, shared: Shared, bandwidth: int
) -> tuple[Array, Array]:
    """From the first look (genes, contrasts, niches), those that go on; and each contrast's bar, which the pilot sets.

    A pooled slope makes zero the wrong place to look from, so it sends on the gene's other contrasts too.
    """
    with np.errstate(all="ignore"):
        plain = found.estimate**2 / (found.model_variance + found.variance) * 2
        # Half of that is the sandwich, whose noise gives the tails of a t with four times the df.
        squared = 4 * found.df * np.log1p(plain / (4 * found.df))
        if not context.settings.rules.is_moderated:
            squared = np.fmax(squared, found.df * np.log1p(found.estimate**2 / found.variance / found.df))
    lenient = np.concatenate([np.fmax(plain, squared)[:, :1], squared[:, 1:]], 1)
    is_large, bars = abs(found.estimate) > LARGE_SLOPE, np.ones(squared.shape[1])
    if context.are_joint or context.cells.n_niches == 1:
        chance = np.repeat(PASSED_BY_CHANCE, [1, squared.shape[1] - 1])[:, None]
        stands_out = (lenient > _squared(chance / squared.shape[-1])).any(-1, keepdims=True)
    else:
        stands_out = (lenient > LIGAND_ERRORS**2) & is_large
    if context.are_joint:
        # The type's own niche is not tested, so it matters only as far as it bends the others' slopes.
        squared *= is_large | np.array([context.index_type not in niche.types for niche in context.niches])
        bars = _bars(squared[shared.pilot]) if shared.bars is None else shared.bars[bandwidth]
        stands_out &= (squared > _squared(bars)[:, None]).any(-1, keepdims=True)
    is_tested = genes.leaked_totals.sum(0) <= MAX_LEAKED_SHARE * genes.totals.sum(0)
    wanted = (stands_out | stands_out[:, :1] | is_unlike[..., None]) & is_tested[:, None, None]
    return np.broadcast_to(wanted, squared.shape), bars


def _bars(squared: Array) -> Array:
    """Benjamini and Hochberg's threshold for each contrast, with one call more, so that a small pilot is lenient."""
    pvalues = np.nan_to_num(2 * ndtr(-np.sqrt(squared)), nan=1).swapaxes(0, 1).reshape(squared.shape[1], -1)
    n_called = (benjamini_hochberg(pvalues) < PILOT_FDR).sum(1)
    return np.maximum(PILOT_FDR * (n_called + 1) / pvalues.shape[1], LEAST_BAR)


def _squared(pvalue: Array) -> Array:
    return ndtri(pvalue / 2) ** 2
