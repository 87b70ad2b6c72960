"""Ragged groups laid out as equal slabs, so that one batched product serves any number of sections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from spide_scverse._arrays import Array, chunks

# Elements in one run of slabs: a few such arrays fit a CPU's cache, or keep a GPU busy.
RUN_ELEMENTS = {"cpu": 2**18, "cuda": 2**25}
# What one more slab costs a batched product, in items.
SLAB_OVERHEAD_ITEMS = 10


def large_array(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Uninitialised, in float32, for memory that is taken and freed with every block.

    Numpy asks for huge pages, which are five times as quick to fill once the system has them at hand.
    """
    if like.is_cpu:
        return torch.from_numpy(np.empty(shape, np.float32))
    return like.new_empty(shape, dtype=torch.float32)


@dataclass(frozen=True)
class Slabs:
    """Each slab holds items of one group, then padding."""

    item: Array  # (slabs, length): the item in each slot, or the number of items for padding
    group: Tensor  # (slabs,)
    n_groups: int

    @classmethod
    def of(cls, groups: Array, device: torch.device) -> Self:
        """Lay out items with ascending group codes, at the slab length that wastes least."""
        sizes, lengths = np.bincount(groups), np.arange(4, 513)
        distinct, times = np.unique(sizes, return_counts=True)
        cost = -(-distinct // lengths[:, None]) @ times * (lengths + SLAB_OVERHEAD_ITEMS)
        length = int(lengths[cost.argmin()])
        per_group = -(-sizes // length)
        padding = per_group * length - sizes
        item = np.full(per_group.sum() * length, len(groups))
        item[np.arange(len(groups)) + (np.cumsum(padding) - padding)[groups]] = np.arange(len(groups))
        group = torch.as_tensor(np.repeat(np.arange(len(sizes)), per_group), device=device)
        return cls(item.reshape(-1, length), group, len(sizes))

    def lay_out(self, values: Array) -> Tensor:
        """Values (items, columns) in their own type (slabs, length, columns), zero in the padding."""
        padded = values.take(self.item, 0, mode="clip")
        padded[self.item == len(values)] = 0
        return torch.as_tensor(padded, device=self.group.device)

    def slots_for(self, members: Self, item: Array) -> Tensor:
        """For each slot of some `members` of these items, the slot of its `item`. Padding gets one beyond them all."""
        slots = np.append(np.flatnonzero(self.item <= item.max())[item], self.item.size)
        return torch.as_tensor(slots[members.item], device=self.group.device)

    def runs(self, width: int) -> list[slice]:
        """Slices of slabs to work on at once, when each item has `width` values."""
        return chunks(len(self.item), RUN_ELEMENTS[self.group.device.type] // (self.item.shape[1] * max(width, 1)))

    def zeros(self, *shape: int) -> Tensor:
        """Zeros (groups, *shape) to accumulate in."""
        return torch.zeros((self.n_groups, *shape), dtype=torch.float64, device=self.group.device)

    def total(self, values: Tensor) -> Tensor:
        """Sum a value per slab within groups."""
        return self.zeros(*values.shape[1:]).index_add_(0, self.group, values.double())
