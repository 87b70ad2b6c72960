"""Cells of one stratum with all but the same columns have the same mean, so their sum says all that they do of it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from spide_scverse._arrays import Array, group_codes, group_means, per_group
from spide_scverse._cells.block import LOG2_MEAN_LIMIT, Block
from spide_scverse._cells.cell_model import CellDesign, Coefficients
from spide_scverse._cells.evidence import Tiles

# In log depth, or in SD of a covariate. What is left within a pool adds under 0.001 to the dispersion.
WIDTH = 0.1
# With fewer, summing the cells costs more than it saves.
MIN_CELLS_PER_POOL = 3


@dataclass(frozen=True)
class Pools:
    cells: Tiles
    design: CellDesign
    sizes: Tensor  # (slabs, length, 1)
    slot: Tensor  # for each slot of the cells' slabs, that of its pool, or one beyond them all for the padding

    @classmethod
    def of(cls, columns: Array, stratum: Array, unit: Array, design: CellDesign) -> Self | None:
        pool = group_codes(stratum, *((columns - columns.min(0)) // WIDTH).astype(int).T)
        if (pool.max() + 1) * MIN_CELLS_PER_POOL > len(pool):
            return None
        own = CellDesign.of(
            group_means(pool, columns), per_group(pool, stratum), per_group(pool, unit), design.unit.device
        )
        slots = np.append(np.flatnonzero(own.slabs.item <= pool.max())[pool], own.slabs.item.size)
        sizes, slot = own.slabs.lay_out(np.bincount(pool)[:, None]).float(), slots[design.slabs.item.ravel()]
        return cls(Tiles.of(pool, stratum, design), own, sizes, torch.as_tensor(slot, device=sizes.device))

    def means(self, block: Block) -> Block:
        sums = [self.cells.sums(block.counts[..., some].float().contiguous())[0] for some in block.parts(block.n_genes)]
        return Block(self.design, torch.cat(sums, -1).div_(self.sizes.clamp_min(1)), block.totals, sizes=self.sizes)

    def cell_terms(self, block: Block, at: Coefficients, cells: Tensor) -> None:
        """Fill in the cells' weights, their residuals, and any part of those that leaked in, at their pools' means."""
        stratum, columns = self.design.slabs.group, self.design.columns[1:].permute(1, 2, 0)
        log_mean = at.intercepts[stratum, None] + columns.double() @ at.slopes
        mean = log_mean.div_(np.log(2)).clamp_max_(LOG2_MEAN_LIMIT).exp2_()
        # A stratum with no counts says nothing of slopes.
        damping = (block.totals > 0)[stratum, None] / (1 + at.dispersion * mean)
        weight, damping = (pad(values.flatten(0, 1).float(), (0, 0, 0, 1)) for values in (mean * damping, damping))
        torch.index_select(damping, 0, self.slot, out=cells[0].flatten(0, 1))
        for term, counts in zip(cells[1:], (block.counts, block.leaked), strict=False):
            term.copy_(counts).mul_(cells[0])
        torch.index_select(weight, 0, self.slot, out=cells[0].flatten(0, 1))
        cells[1] -= cells[0]
