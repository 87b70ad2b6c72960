"""Symmetric matrices kept as their upper triangles, row by row, with the genes last: (..., pairs, genes)."""

import math
from functools import cache

import torch
from torch import Tensor


def triangle(n: int, device: torch.device) -> Tensor:
    """The row and the column of each pair (2, pairs)."""
    return torch.triu_indices(n, n, device=device)


def unpack(packed: Tensor) -> Tensor:
    """The whole matrices, with the genes first: (genes, ..., n, n)."""
    n = math.isqrt(2 * packed.shape[-2])
    return take_last(by_gene(packed), pair_numbers(n, packed.device)).unflatten(-1, (n, n))


def take_last(values: Tensor, positions: Tensor) -> Tensor:
    """Torch picks from the last axis several times as quickly if there is only one other."""
    return values.flatten(0, -2).index_select(1, positions).view(*values.shape[:-1], len(positions))


def by_gene(values: Tensor) -> Tensor:
    """With the genes' axis moved from last to first."""
    return values.flatten(0, -2).T.contiguous().unflatten(1, values.shape[:-1])


def absorb_first(packed: Tensor, score: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Eliminate the first coefficient in place, from (groups, pairs, genes) and from scores (..., groups, n, genes)."""
    n = score.shape[-2]
    first, rest = packed[:, 1:n], packed[:, n:]
    ratio = first / (packed[:, :1] + ridge)
    for i, row in enumerate(rest.split(list(range(n - 1, 0, -1)), 1)):
        row.addcmul_(ratio[:, i : i + 1], first[:, i:], value=-1)
    return rest, score[..., 1:, :].addcmul_(ratio, score[..., :1, :], value=-1)


@cache
def pair_numbers(n: int, device: torch.device) -> Tensor:
    """For each entry of a whole matrix, row by row."""
    left, right = triangle(n, device)
    pair = left.new_empty((n, n))
    pair[left, right] = pair[right, left] = torch.arange(len(left), device=device)
    return pair.flatten()
