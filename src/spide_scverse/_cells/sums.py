"""The solver's pass over the cells: float32 within a run, float64 between runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spide_scverse._cells.block import Block, Terms
from spide_scverse._cells.cell_model import Coefficients
from spide_scverse._cells.packed import unpack


@dataclass(frozen=True)
class Sums:
    scores: Tensor  # (strata, 1 + slopes, genes)
    weights: Tensor  # (strata, 1 + slopes, genes)
    products: Tensor  # (genes, slopes, slopes)
    for_dispersion: Tensor  # (4, genes)


def accumulate(blocks: Sequence[Block], at: Coefficients, curvature: tuple[Tensor, Tensor] | None = None) -> list[Sums]:
    """For blocks that differ only in columns whose slopes are zero, and so have the same means.

    A `curvature` stands in for the weights and the products.
    """
    first, dispersion, zeros = blocks[0], at.dispersion.float(), at.dispersion.new_zeros
    design, n_terms = first.design, 1 if curvature else 2
    n_pairs = design.n_slopes * (design.n_slopes + 1) // 2
    projected = [zeros((n_terms, design.slabs.n_groups, len(design.columns), first.n_genes)) for _ in blocks]
    products, factors = [zeros((n_pairs, first.n_genes)) for _ in blocks], [b.products(1) for b in blocks]
    one, by_run = dispersion.new_ones(()), dispersion.new_empty((len(first.runs), 4, first.n_genes))
    scratch = first.scratch(5, lambda five: (five[:4], *five, five[:n_terms], five[1].flatten(0, 1)))
    runs = first.linearise(at, [Terms(views[5], views[1], views[4]) for views in scratch])
    for number, (_, views, totals) in enumerate(zip(runs, scratch, by_run, strict=True)):
        summed, residual, observed, log_gap, weight, inflation, for_mean, observed_by_slot = views
        # Rounding the inflation moves both terms alike, so this needs no log1p, which is very slow in torch.
        torch.log(inflation, out=log_gap)
        torch.addcdiv(log_gap, torch.sub(inflation, one, out=observed), inflation, value=-1, out=log_gap)
        torch.addcmul(weight, torch.mul(residual, weight, out=observed), dispersion, out=observed)
        if first.sizes is not None:
            summed *= first.sizes[first.runs[number].slabs]
        # Near Poisson these sums all but cancel, and a matrix product would round them too coarsely.
        torch.sum(summed, (1, 2), out=totals)
        for block, on_columns, on_pairs, factor in zip(blocks, projected, products, factors, strict=True):
            block.runs[number].project(on_columns, for_mean)
            if curvature is None:
                torch.add(on_pairs, next(factor) @ observed_by_slot, out=on_pairs)
    for_dispersion = by_run.sum(0, dtype=torch.float64)
    return [
        Sums(on_columns[0], *curvature or (on_columns[1], unpack(on_pairs)), for_dispersion)
        for on_columns, on_pairs in zip(projected, products, strict=True)
    ]
