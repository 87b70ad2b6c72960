"""How transcripts move from the cells of other types: to those that touch them, and further, as processes do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import embedding_bag

from spide_scverse._arrays import Array, by_group, group_codes, per_group, stable_order
from spide_scverse._model import Cohort
from spide_scverse._run.device import empty_batch
from spide_scverse._run.threads import largest_first, torch_threads

# More than touch a cell in a plane.
NEIGHBOURS = 8
# The SD of the far range. Processes carry transcripts 20 to 60 µm.
FAR_UM = 25
# Quadratic splines on a grid of this step, out and back, make a kernel of that SD.
GRID_UM = FAR_UM * 2**0.5
# Small sections are worked on together, and so many counts at a time stay in a CPU's cache.
PATCH_CELLS, PATCH_ELEMENTS = 4096, 2**19
# Rows of whole cache lines are a quarter quicker to add up.
GENE_STEP = 32


@dataclass(frozen=True)
class Patch:
    """Some whole sections. A pair is a node of the grid with a cell type that lies around it."""

    rows: Array  # (cells,): positions in the transfer's rows, with neighbours close together
    cell_type: Array  # (cells,)
    source: Tensor  # (draws,): what each cell in turn draws on: its neighbours of other types, then its nine pairs
    source_start: Tensor  # (cells,)
    source_weight: Tensor  # (draws,)
    source_type: Array  # (draws,): the neighbour's, or -1 for a pair
    node: Tensor  # (pairs,), ascending
    node_start: Tensor  # (nodes,)
    giver: Tensor  # (cells * 9,): the cells of each pair in turn
    giver_start: Tensor  # (pairs,)
    giver_weight: Tensor  # (cells * 9,): such that what a cell gives adds up to 1

    @classmethod
    def of(cls, rows: Array, xy: Array, section: Array, cell_type: Array, receives: Array) -> Self:
        """From these cells' values. Only those that `receives` marks are given near neighbours."""
        near, near_weight = _near(xy, section, receives)
        node, weight = _splines(xy, section)
        pair = group_codes((node * (cell_type.max() + 1) + cell_type[:, None]).ravel())
        node_of_pair = per_group(pair, node.ravel())
        received = (np.bincount(node.ravel(), weight.ravel())[node] * weight).sum(1, keepdims=True)
        starts = np.arange(0, weight.size + 1, weight.shape[1])
        spread = sparse.csc_array(((weight / received).ravel(), pair, starts)).tocsr()
        # The pairs follow the cells in one table.
        sources = np.hstack([near, len(xy) + pair.reshape(weight.shape)], dtype=np.int32)
        weights = np.hstack([near_weight * (cell_type[near] != cell_type[:, None]), weight], dtype=np.float32)
        used = np.flatnonzero(weights != 0)
        source = sources.take(used)
        return cls(
            rows,
            cell_type,
            source=torch.from_numpy(source),
            source_start=torch.from_numpy(used.searchsorted(np.arange(len(xy)) * weights.shape[1])).int(),
            source_weight=torch.from_numpy(weights.take(used)),
            source_type=np.append(cell_type, -1).astype(np.int16).take(source, mode="clip"),
            node=torch.tensor(node_of_pair, dtype=torch.int32),
            node_start=torch.tensor(node_of_pair.searchsorted(np.arange(node.max() + 1))).int(),
            giver=torch.tensor(spread.indices, dtype=torch.int32),
            giver_start=torch.tensor(spread.indptr[:-1], dtype=torch.int32),
            giver_weight=torch.tensor(spread.data, dtype=torch.float32),
        )

    def received(self, counts: Array, rates: Array, factor: Array | None) -> Iterator[tuple[slice, Tensor]]:
        """What each cell gets of some genes at a time, at the givers' rates (2, types) times any factor of its own."""
        near_rate, far_rate = (
            np.append(rates[0], 1).astype(np.float32),
            torch.from_numpy(rates[1, self.cell_type]).float(),
        )
        n_cells, giver_weight = len(self.rows), self.giver_weight * far_rate.index_select(0, self.giver)
        weights = torch.from_numpy(near_rate.take(self.source_type)).mul_(self.source_weight)
        own_factor = None if factor is None else torch.from_numpy(factor[self.rows, None]).float()
        width = GENE_STEP * max(PATCH_ELEMENTS // n_cells // GENE_STEP, 1)
        pairs = torch.arange(len(self.node), dtype=torch.int32)
        for first in range(0, counts.shape[1], width):
            genes = slice(first, min(first + width, counts.shape[1]))
            table = weights.new_empty((n_cells + len(self.node), genes.stop - genes.start))
            table[:n_cells] = torch.from_numpy(counts[self.rows, genes])
            by_pair = embedding_bag(self.giver, table, self.giver_start, mode="sum", per_sample_weights=giver_weight)
            by_node = embedding_bag(pairs, by_pair, self.node_start, mode="sum")
            torch.index_select(by_node, 0, self.node, out=table[n_cells:]).sub_(by_pair)
            found = embedding_bag(self.source, table, self.source_start, mode="sum", per_sample_weights=weights)
            yield genes, found if own_factor is None else found.mul_(own_factor)


@dataclass(frozen=True)
class Transfer:
    """The cells of the sections that the study uses, in patches."""

    patches: list[Patch]
    rows: Array  # (cells,): their ascending positions in the cohort

    @classmethod
    def of(cls, cohort: Cohort, receives: Array, n_jobs: int) -> Self:
        rows = np.flatnonzero(np.isin(cohort.section, cohort.section[cohort.unit >= 0]))
        xy, section, cell_type, receives = (
            v.take(rows, 0) for v in (cohort.xy, cohort.section, cohort.cell_type, receives)
        )
        strip = group_codes(section, (xy[:, 0] // (4 * GRID_UM)).astype(int))
        order, sizes = by_group(strip, stable_order(xy[:, 1], xy[:, 0])), np.bincount(section)
        patch = ((np.cumsum(sizes) - sizes) // PATCH_CELLS)[section[order]]

        def make(own: Array) -> Patch:
            return Patch.of(own, xy.take(own, 0), section[own] - section[own[0]], cell_type[own], receives[own])

        return cls(largest_first(make, np.split(order, np.flatnonzero(np.diff(patch)) + 1), n_jobs), rows)

    def received(
        self, counts: Array, rates: Array, n_jobs: int, factor: Array | None = None, dtype: Any = np.float32
    ) -> Array:
        """The counts that leaked into each of the `rows`, from their own `counts` and `factor`."""
        leaked = empty_batch(counts.shape, dtype)
        kind = torch.from_numpy(leaked).dtype

        def fill(patch: Patch) -> None:
            for genes, values in patch.received(counts, rates, factor):
                leaked[patch.rows, genes] = values.clamp_max_(torch.finfo(kind).max).to(kind).numpy()

        with torch_threads(n_jobs) as workers:
            list(workers.map(fill, self.patches))
        return leaked


def _near(xy: Array, section: Array, receives: Array) -> tuple[Array, Array]:
    """The nearest cells, and weights that fall to zero at the next one, so that ties do not matter."""
    apart = 3 * xy.max() + 1
    points, cells = xy + np.outer(section, [apart, 0]), np.flatnonzero(receives)
    distance, found = KDTree(points, balanced_tree=False).query(points[cells], NEIGHBOURS + 2, 0, 2, apart / 2)
    distance = np.minimum(distance, apart)
    weight = np.exp(-0.5 * (distance / distance[:, 3:4].clip(1e-9, FAR_UM)) ** 2)
    weight = (weight - weight[:, -1:]) * (found != cells[:, None])
    near, shares = np.zeros((len(xy), NEIGHBOURS + 1), int), np.zeros((len(xy), NEIGHBOURS + 1))
    near[cells], shares[cells] = found[:, :-1] % len(xy), weight[:, :-1] / (weight.sum(1, keepdims=True) + 0.1)
    return near, shares


def _splines(xy: Array, section: Array) -> tuple[Array, Array]:
    """The nine nodes around each cell, numbered from 0, and their weights."""
    nearest = np.rint(xy / GRID_UM).astype(int)
    offset, size = xy / GRID_UM - nearest, nearest.max() + 3
    along = np.stack([(0.5 - offset) ** 2 / 2, 0.75 - offset**2, (0.5 + offset) ** 2 / 2], -1)
    corner, corners = pd.factorize((section * size + nearest[:, 0]) * size + nearest[:, 1])
    nodes = pd.factorize((corners[:, None] + (np.arange(3)[:, None] * size + np.arange(3)).ravel()).ravel())[0]
    return nodes.reshape(-1, 9)[corner], (along[:, 0, :, None] * along[:, 1, None]).reshape(-1, 9)
