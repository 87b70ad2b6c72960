"""The solver's pass over the cells: float32 within a run, float64 between runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spide_scverse._cells.block import Block
from spide_scverse._cells.model import Coefficients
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
    design, n_terms, (left, right) = first.design, 1 if curvature else 2, first.design.slope_pairs
    projected = [zeros((n_terms, design.slabs.n_groups, len(design.columns), first.n_genes)) for _ in blocks]
    products, dispersion_sums = [zeros((len(left), first.n_genes)) for _ in blocks], zeros((4, 1, first.n_genes))
    for number, ((run, own, mean), terms) in enumerate(zip(first.means(at), first.scratch("terms", 4), strict=True)):
        residual, observed, log_inflation, weight = terms.unbind()
        torch.mul(mean, dispersion, out=log_inflation)
        torch.add(log_inflation, 1, out=weight)
        log_inflation.log1p_()
        residual.copy_(run.counts).sub_(mean).div_(weight)
        torch.div(mean, weight, out=weight)
        torch.mul(residual, weight, out=observed)
        torch.addcmul(weight, observed, dispersion, out=observed)
        dispersion_sums += run.is_cell @ terms.flatten(1, 2)
        terms = terms[:n_terms]
        if first.leak is not None:
            terms *= own.div_(mean)
            if curvature is None:
                observed *= own
        for block, on_columns, on_pairs in zip(blocks, projected, products, strict=True):
            block.runs[number].project(on_columns, terms)
            if curvature is None:
                on_pairs += block.runs[number].products(left, right) @ observed.flatten(0, 1)
    return [
        Sums(on_columns[0], *curvature or (on_columns[1], unpack(on_pairs)), dispersion_sums[:, 0])
        for on_columns, on_pairs in zip(projected, products, strict=True)
    ]
