"""Reduce the cells of each unit to an information matrix and a score for the niches' slopes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from spide_scverse._arrays import Array, per_group
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign, Coefficients
from spide_scverse._cells.packed import absorb_first, by_gene, unpack
from spide_scverse._cells.slabs import Slabs

# Enough to absorb an intercept that has no information.
INTERCEPT_RIDGE = 1e-3
# A patient's own slope on depth or a covariate is within about 1 of the shared one.
NUISANCE_RIDGE = 1.0
# The variance only sets weights, so it need not converge.
TILE_VARIANCE_STEPS = 5


@dataclass(frozen=True)
class Evidence:
    """All that the tests need to know of the counts, in float64."""

    information: Tensor  # (genes, units, niches, niches); may be singular
    weighted_slopes: Tensor  # (genes, units, niches): the information times the unit's own slopes
    tile_variance: Tensor  # (genes,)


@dataclass(frozen=True)
class Tiles:
    """Squares of tissue, nested in strata, whose cells share a random intercept."""

    slabs: Slabs  # tiles by stratum
    slot: Tensor  # (cells,): where each cell lies in the flattened design, in order of tile
    start: Array  # (tile slots + 1,): where each tile starts in `slot`
    device_start: Tensor
    columns: Tensor  # (1 + slopes, cells), in order of tile

    @classmethod
    def of(cls, tile: Array, stratum: Array, design: CellDesign) -> Self:
        """From each cell's tile, with tiles numbered in ascending order of stratum."""
        device = design.columns.device
        slabs = Slabs.of(per_group(tile, stratum), device)
        slot = np.flatnonzero(design.slabs.item.ravel() < len(tile))[np.argsort(tile, kind="stable")]
        sizes = np.append(np.bincount(tile), 0)[slabs.item.ravel()]
        start = np.append(0, np.cumsum(sizes))
        slots, device_start = (torch.as_tensor(values, device=device) for values in (slot, start))
        return cls(slabs, slots, start, device_start, design.columns.flatten(1)[:, slots])

    def sums(self, values: Tensor, run: slice = slice(None), n_columns: int = 1) -> Tensor:
        """Tile sums of `values` (slabs, length, genes) times each leading column: (columns, slabs, length, genes)."""
        length = self.slabs.item.shape[1]
        first, last, _ = run.indices(len(self.slabs.item))
        cells = slice(*self.start[[first * length, last * length]].tolist())
        by_column = (cells.stop - cells.start) * torch.arange(n_columns, device=values.device)[:, None] - cells.start
        sums = embedding_bag(
            self.slot[cells].repeat(n_columns),
            values.flatten(0, 1),
            (self.device_start[first * length : last * length] + by_column).flatten(),
            mode="sum",
            per_sample_weights=self.columns[:n_columns, cells].flatten(),
        )
        return sums.view(n_columns, last - first, length, -1)


def unit_evidence(block: Block, tiles: Tiles, fit: Coefficients, n_niches: int) -> Evidence:
    """One scoring step from the shared fit for each unit. The niches are the design's last columns."""
    design = block.design
    cells = working_values(block, fit)
    weights, information, score = cells.weights, cells.information, cells.score
    tile_weight, tile_residual = tiles.sums(weights)[0], tiles.sums(cells.residuals)[0]
    variance = _tile_variance(tile_weight, tile_residual, information[tiles.slabs.group, :1].float())

    n_columns = len(design.columns)
    for run in tiles.slabs.runs(block.n_genes * n_columns // 4):
        sums, stratum = tiles.sums(weights, run, n_columns), tiles.slabs.group[run]
        root_shrinkage = sums[0].mul(variance).add_(1).div_(variance).rsqrt_()
        information.index_add_(0, stratum, _pair_sums(sums.mul_(root_shrinkage)), alpha=-1)
        taken_up = sums.mul_(root_shrinkage.mul_(tile_residual[run])).sum(2)
        score.index_add_(0, stratum, taken_up.double().transpose(0, 1), alpha=-1)

    # A stratum with no counts says nothing of slopes, even where leakage predicts some.
    has_counts = (block.totals > 0)[:, None]
    within = absorb_first(information.mul_(has_counts), score.mul_(has_counts), INTERCEPT_RIDGE)
    information, score = map(design.per_unit, within)
    for _ in range(design.n_slopes - n_niches):
        information, score = absorb_first(information, score, NUISANCE_RIDGE)
    information = unpack(information)
    shared = information.flatten(1, 2) @ by_gene(fit.slopes[-n_niches:])[..., None]
    return Evidence(information, by_gene(score) + shared.view(information.shape[:3]), variance.double())


@dataclass(frozen=True)
class WorkingValues:
    """The model linearised at some coefficients, with the cells taken for independent."""

    weights: Tensor  # (slabs, length, genes)
    residuals: Tensor  # (slabs, length, genes), times the weights
    information: Tensor  # (strata, pairs of columns, genes)
    score: Tensor  # (strata, columns, genes)


def working_values(block: Block, at: Coefficients) -> WorkingValues:
    design, dispersion = block.design, at.dispersion.float()
    weights, residuals = (dispersion.new_empty(block.counts.shape) for _ in range(2))
    information, score = (design.slabs.zeros(n, block.n_genes) for n in (design.upper.shape[1], len(design.columns)))
    one = dispersion.new_ones(())
    parts = block.means(at), block.split(weights), block.split(residuals), block.products(design.upper)
    for (run, own, mean), weight, residual, products in zip(*parts, strict=True):
        variance = torch.mul(torch.addcmul(one, mean, dispersion, out=weight), mean, out=weight)
        own_over_variance = torch.div(own, variance, out=weight)
        torch.mul(torch.sub(residual.copy_(run.counts), mean, out=residual), own_over_variance, out=residual)
        torch.mul(own_over_variance, own, out=weight)
        run.add(information, products.view(-1, *weight.shape[:2]).transpose(0, 1) @ weight)
        run.project(score, residual)
    return WorkingValues(weights, residuals, information, score)


def _pair_sums(values: Tensor) -> Tensor:
    """From (columns, slabs, length, genes), each slab's sums of products of columns (slabs, pairs, genes)."""
    sizes, products = list(range(len(values), 0, -1)), torch.empty_like(values)
    packed = values.new_empty((sum(sizes), values.shape[1], values.shape[3]))
    for i, (row, sums) in enumerate(zip(values, packed.split_with_sizes(sizes), strict=True)):
        torch.sum(torch.mul(row, values[i:], out=products[i:]), 2, out=sums)
    return packed.double().transpose(0, 1)


def _tile_variance(weight: Tensor, residual: Tensor, stratum_weight: Tensor) -> Tensor:
    """The variance of the tiles' intercepts for each gene, by weighted moments."""
    exposure, excess, damping, damped = weight.new_empty((4, *weight.shape)).unbind()
    free = torch.div(weight, -stratum_weight.clamp_min(1e-20), out=exposure).add_(1).clamp_min_(0).mul_(weight)
    torch.square(residual, out=excess).sub_(free)
    exposure *= weight
    variance, one = weight.new_zeros(weight.shape[-1]), weight.new_ones(())
    for _ in range(TILE_VARIANCE_STEPS):
        torch.addcmul(one, weight, variance, out=damping).square_()
        above, below = (torch.div(values, damping, out=damped).sum((0, 1)) for values in (excess, exposure))
        variance = (above / below.clamp_min_(1e-6)).clamp_(0, 10)
    return variance
