"""Cells of one stratum with all but the same columns have the same mean, so their sum says all that they do of it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from spide_scverse._arrays import Array, chunks, group_codes, group_means, per_group
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign
from spide_scverse._cells.evidence import Tiles
from spide_scverse._cells.screen import MIN_PART_GENES, PART_ELEMENTS

# In log depth, or in SD of a covariate. What is left within a pool adds under 0.001 to the dispersion.
WIDTH = 0.1
# With fewer, summing the cells costs more than it saves.
MIN_CELLS_PER_POOL = 3


@dataclass(frozen=True)
class Pools:
    cells: Tiles
    design: CellDesign
    sizes: Tensor  # (slabs, length, 1)

    @classmethod
    def of(cls, columns: Array, stratum: Array, unit: Array, design: CellDesign) -> Self | None:
        pool = group_codes(stratum, *((columns - columns.min(0)) // WIDTH).astype(int).T)
        if (pool.max() + 1) * MIN_CELLS_PER_POOL > len(pool):
            return None
        own = CellDesign.of(
            group_means(pool, columns), per_group(pool, stratum), per_group(pool, unit), design.unit.device
        )
        return cls(Tiles.of(pool, stratum, design), own, own.slabs.lay_out(np.bincount(pool)[:, None]).float())

    def means(self, block: Block) -> Block:
        width = max(PART_ELEMENTS[block.counts.device.type] // block.design.slabs.item.size, MIN_PART_GENES)
        sums = [
            self.cells.sums(block.counts[..., some].float().contiguous())[0] for some in chunks(block.n_genes, width)
        ]
        return Block(self.design, torch.cat(sums, -1).div_(self.sizes.clamp_min(1)), block.totals, sizes=self.sizes)
