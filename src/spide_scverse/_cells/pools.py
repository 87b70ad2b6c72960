"""Cells of one stratum with all but the same columns have the same mean, so their sum says all that they do of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from spide_scverse._arrays import Array, group_codes, group_means, per_group
from spide_scverse._cells.block import LOG2_MEAN_LIMIT, Block, Run, Terms
from spide_scverse._cells.cell_model import CellDesign, Coefficients

# In log depth, or in SD of a covariate. What is left within a pool adds under 0.001 to the dispersion.
WIDTH = 0.1
# With fewer, summing the cells costs more than it saves.
MIN_CELLS_PER_POOL = 3


@dataclass(frozen=True)
class Pools:
    design: CellDesign
    sizes: Tensor  # (slabs, length, 1)
    of_slot: Tensor  # (the cells' slabs, length): the slot of each cell's pool

    @classmethod
    def of(cls, columns: Array, stratum: Array, unit: Array, design: CellDesign) -> Self | None:
        pool = group_codes(stratum, *((columns - columns.min(0)) // WIDTH).astype(int).T)
        if (pool.max() + 1) * MIN_CELLS_PER_POOL > len(pool):
            return None
        own = CellDesign.of(
            group_means(pool, columns), per_group(pool, stratum), per_group(pool, unit), design.unit.device
        )
        return cls(own, own.slabs.lay_out(np.bincount(pool)[:, None]).float(), own.slabs.slots_for(design.slabs, pool))

    def means(self, block: Block) -> Block:
        sums = self.sizes.new_zeros((self.sizes.numel() + 1, block.n_genes))
        scratch = block.scratch(1, lambda one: (one[0], one[0].flatten(0, 1)))
        for run, pool, (counts, by_slot) in zip(block.runs, block.split(self.of_slot), scratch, strict=True):
            counts.copy_(run.counts)
            sums.index_add_(0, pool.flatten(), by_slot)
        means = sums[:-1].unflatten(0, self.sizes.shape[:2]).div_(self.sizes.clamp_min(1))
        return Block(self.design, means, block.totals, sizes=self.sizes)

    def linearise(self, block: Block, at: Coefficients, into: Iterable[Terms]) -> Iterator[Run]:
        """As the block of cells would, but at their pools' means."""
        stratum, columns = self.design.slabs.group, self.design.columns[1:].permute(1, 2, 0)
        log_mean = torch.baddbmm(
            at.intercepts.float()[stratum, None], columns, at.slopes.float().expand(len(stratum), -1, -1)
        )
        mean = pad(log_mean.div_(np.log(2)).clamp_max_(LOG2_MEAN_LIMIT).exp2_().flatten(0, 1), (0, 0, 0, 1))
        dispersion, one = at.dispersion.float(), mean.new_ones(())
        for run, pool, terms in zip(block.runs, block.split(self.of_slot), into, strict=True):
            torch.index_select(mean, 0, pool.flatten(), out=terms.weight.flatten(0, 1))
            terms.from_means(run.counts, dispersion, one)
            yield run
