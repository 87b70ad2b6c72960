"""Q-values: the smallest false discovery rate at which each hypothesis is selected. NaN marks what is not tested."""

import numpy as np
import torch

from spide_scverse._arrays import Array


def benjamini_hochberg(pvalues: Array) -> Array:
    """Within each row of the last axis."""
    order = np.argsort(pvalues, -1)
    rank = np.arange(1, pvalues.shape[-1] + 1)
    scaled = np.take_along_axis(pvalues, order, -1) * np.isfinite(pvalues).sum(-1, keepdims=True) / rank
    qvalues = np.empty_like(scaled)
    np.put_along_axis(qvalues, order, np.fmin.accumulate(scaled[..., ::-1], -1)[..., ::-1].clip(max=1), -1)
    return qvalues


def hierarchical(gene: Array, index: Array, triplet: Array) -> tuple[Array, Array, Array]:
    """Benjamini and Bogomolov's procedure on p-values (genes,), (genes, index types) and (genes, index types, niches).

    A family is tested only if its parent is selected, at the rate above it times the share selected there.
    """
    gene, index, triplet = map(benjamini_hochberg, (gene, index, triplet))
    within_gene = _rate_that_passes(index, triplet.reshape(len(gene), -1)).reshape(triplet.shape)
    index, triplet = (
        np.maximum(_rate_that_passes(gene[None], needed.reshape(1, -1)).reshape(needed.shape).T, gene).T.clip(max=1)
        for needed in (index, np.maximum(within_gene, index[..., None]))
    )
    return gene, index, triplet


def _rate_that_passes(parents: Array, needed: Array) -> Array:
    """For each row, the least rate that, times the share of `parents` that it selects, reaches each `needed` rate."""
    n = np.isfinite(parents).sum(-1, keepdims=True)
    steps = np.sort(np.pad(np.nan_to_num(parents, nan=np.inf), ((0, 0), (0, 1)), constant_values=np.inf), -1)
    passed_on = steps * np.arange(1, steps.shape[1] + 1) / n.clip(1)
    below = torch.searchsorted(torch.tensor(passed_on), torch.tensor(np.nan_to_num(needed))).numpy()
    between_steps = np.where(below > 0, needed * n / below.clip(1), np.inf)
    return np.where(np.isnan(needed), np.nan, np.minimum(np.take_along_axis(steps, below, -1), between_steps))
