"""Sums over the cells of a comparison of regions."""

from dataclasses import replace

import numpy as np
import torch

from spide_scverse._arrays import Array, bounds, group_codes, members, per_group
from spide_scverse._model import Comparison

# Enough pools to estimate a dispersion from, in all and in each group.
MIN_POOLS, POOLS_PER_GROUP = 100, 4
# The reach of the field that the score test allows for, as a share of the section's width: the upper quartile of those
# fitted to real tissue.
FAR_FIELD = 0.25
# With so many waves, and cells of each part, the sandwich's shortfall is known to a few percent.
FAR_FIELD_WAVES, FAR_FIELD_CELLS = 1024, 500


def pools(cells: Comparison) -> Array:
    """Equally many cells that differ in nothing but size, and little in that. Their sum says all that they do."""
    group = group_codes(cells.part, *(np.unique(values, return_inverse=True)[1] for values in cells.columns.T))
    order, sizes = np.lexsort((*cells.xy.T, cells.size, group)), np.bincount(group)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[group[order]]
    n_pools = np.ceil(sizes * max(MIN_POOLS, POOLS_PER_GROUP * len(sizes)) / len(group)).astype(int)
    return group_codes(group, rank * n_pools[group] // sizes[group])


def pooled(cells: Comparison, pool: Array) -> Comparison:
    one_each = cells[per_group(pool, np.arange(len(pool)))]
    return replace(one_each, rows=np.arange(len(one_each.rows)), size=np.bincount(pool, cells.size))


def part_information(cells: Comparison) -> Array:
    """On each part's intercept and the columns (parts, columns, columns), were all cells alike."""
    columns = np.column_stack([np.ones(len(cells.rows)), cells.columns])
    return np.stack([columns[rows].T @ columns[rows] for rows in members(cells.part)])


def far_field_scores(rng: np.random.Generator, cells: Comparison) -> Array:
    """The scores (waves, parts, columns) of waves whose frequencies give their sum an exponential covariance."""
    quantile = (np.arange(FAR_FIELD_WAVES) + 0.5) / FAR_FIELD_WAVES
    frequency = np.sqrt(1 / quantile**2 - 1) * np.exp(2j * np.pi * rng.random(FAR_FIELD_WAVES)) / FAR_FIELD
    position = np.empty_like(cells.xy)
    for rows in members(cells.section):
        low, high = bounds(cells.xy[rows])
        position[rows] = (cells.xy[rows] - low) / max((high - low).mean(), 1e-9)
    phase = rng.uniform(0, 2 * np.pi, (cells.section.max() + 1, FAR_FIELD_WAVES))
    columns, scores = np.column_stack([np.ones(len(cells.rows)), cells.columns]), []
    for rows in members(cells.part):
        some = rows[np.lexsort(position[rows].T)][:: len(rows) // FAR_FIELD_CELLS + 1]
        angles = position[some] @ frequency.view(float).reshape(-1, 2).T + phase[cells.section[rows[0]]]
        waves = torch.from_numpy(angles).cos_().numpy()
        # Sampling adds noise only to how the waves vary around their mean.
        scores.append(np.outer(waves.mean(0), columns[rows].sum(0)))
        scores[-1] += (waves - waves.mean(0)).T @ columns[some] * (len(rows) / len(some))
    return np.stack(scores, 1)
