"""Reduce the cells of each unit to an information matrix and a score for the niches' slopes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from spide_scverse._arrays import Array, by_group, each_field, per_group
from spide_scverse._cells.block import Block, Terms
from spide_scverse._cells.cell_model import CellDesign, Coefficients
from spide_scverse._cells.packed import absorb_first, by_gene, unpack
from spide_scverse._cells.slabs import Slabs, large_array

# Such a gene is not tested, and this keeps its numbers finite.
MIN_OWN_SHARE = 0.05
# A unit with fewer counts than this is taken to have much the same own share as the others.
PRIOR_COUNTS = 10
# Enough to absorb an intercept that has no information.
INTERCEPT_RIDGE = 1e-3
# A patient's own slope on depth or a covariate is within about 1 of the shared one.
NUISANCE_RIDGE = 1.0
# The variance only sets weights, so it need not converge.
FIRST_TILE_VARIANCE, TILE_VARIANCE_STEPS = 0.1, 3


@dataclass(frozen=True)
class Evidence:
    """All that the tests need to know of the counts, in float64."""

    information: Tensor  # (genes, units, niches, niches); may be singular
    weighted_slopes: Tensor  # (genes, units, niches): the information times the unit's own slopes
    correction: Tensor  # (genes, units, niches): the same, for what the leaked counts would add to those slopes
    tile_variance: Tensor  # (genes,)


@dataclass(frozen=True)
class OwnShare:
    """The share of the counts that did not leak in."""

    overall: Tensor  # (genes,)
    by_unit: Tensor  # (genes, units)

    @classmethod
    def of(cls, totals: Array, leaked: Array, device: torch.device) -> Self:
        """From sums (units, genes)."""
        overall = (1 - leaked.sum(0) / totals.sum(0).clip(1e-9)).clip(MIN_OWN_SHARE, 1)
        by_unit = (totals - leaked + PRIOR_COUNTS * overall) / (totals + PRIOR_COUNTS)
        by_unit = np.where(leaked > 0, by_unit.clip(overall / 4, 1), 1)
        return cls(torch.tensor(overall, device=device), torch.tensor(by_unit.T, device=device))

    def __getitem__(self, genes: slice) -> Self:
        return each_field(self, lambda values: values[genes])

    def evidence(
        self, information: Tensor, at_fit: Tensor, score: Tensor, leaked: Tensor, tile_variance: Tensor
    ) -> Evidence:
        """On the own counts, from that on all: `at_fit` is its information times the fitted slopes, and `leaked` the
        part of its score that leaked in. A slope shows in all the counts only by the share that is the cell's own.
        """
        own = self.by_unit[..., None]
        corrected = own * (own * at_fit + score - leaked)
        undiluted = own**2 * (at_fit + score) / self.overall[:, None, None]
        return Evidence(information.mul_(own[..., None] ** 2), corrected, undiluted - corrected, tile_variance)


@dataclass(frozen=True)
class Tiles:
    """Squares of tissue, nested in strata, whose cells share a random intercept."""

    slabs: Slabs  # tiles by stratum
    of_slot: Tensor  # (the cells' slabs, length): the slot of each cell's tile
    slot: Tensor  # (cells,): where each cell lies in the flattened design, in order of tile
    start: Array  # (tile slots + 1,): where each tile starts in `slot`
    device_start: Tensor
    columns: Tensor  # (1 + slopes, cells), in order of tile
    usual_size: float  # the cells in the tile of the mean cell

    @classmethod
    def of(cls, tile: Array, stratum: Array, design: CellDesign) -> Self:
        """From each cell's tile, with tiles numbered in ascending order of stratum."""
        device = design.columns.device
        slabs = Slabs.of(per_group(tile, stratum), device)
        slot = np.flatnonzero(design.slabs.item.ravel() < len(tile))[by_group(tile)]
        sizes = np.append(np.bincount(tile), 0)[slabs.item.ravel()]
        start = np.append(0, np.cumsum(sizes))
        slots, device_start = (torch.as_tensor(values, device=device) for values in (slot, start))
        columns = design.columns.flatten(1)[:, slots]
        usual_size = float(sizes @ sizes / len(tile))
        return cls(slabs, slabs.slots_for(design.slabs, tile), slots, start, device_start, columns, usual_size)

    def sums(self, values: Tensor, run: slice = slice(None), n_columns: int = 1) -> Tensor:
        """Tile sums of `values` (slabs, length, genes) times each leading column: (columns, slabs, length, genes)."""
        length = self.slabs.item.shape[1]
        first, last, _ = run.indices(len(self.slabs.item))
        cells = slice(*self.start[[first * length, last * length]].tolist())
        by_column = (cells.stop - cells.start) * torch.arange(n_columns, device=values.device)[:, None] - cells.start
        slots, weights = self.slot[cells].repeat(n_columns), self.columns[:n_columns, cells].flatten()
        starts = (self.device_start[first * length : last * length] + by_column).flatten()
        sums = embedding_bag(slots, values.flatten(0, 1), starts, mode="sum", per_sample_weights=weights)
        return sums.view(n_columns, last - first, length, -1)

    def variance(self, weight: Tensor, residual: Tensor, totals: Tensor) -> Tensor:
        """That of the tiles' intercepts for each gene, by moments, from their sums and the strata's weights."""
        of_stratum = totals.float().clamp_min(1e-20).reciprocal_().neg_()[self.slabs.group, None]
        variance, one = weight.new_full(weight.shape[-1:], FIRST_TILE_VARIANCE), weight.new_ones(())
        runs = self.slabs.runs(2 * len(variance))
        memory = weight.new_empty((3, runs[-1].stop - runs[-1].start, *weight.shape[1:]))
        for _ in range(TILE_VARIANCE_STEPS):
            moments = variance.new_zeros((2, len(variance)))
            for run in runs:
                terms = memory[:, : run.stop - run.start]
                (excess, exposure, free), own = terms, weight[run]
                inflation = torch.addcmul(one, own, variance, out=excess)
                torch.div(own, inflation, out=exposure)
                torch.addcmul(one, own, of_stratum[run], out=free).clamp_min_(0).mul_(exposure)
                exposure *= free
                free /= inflation
                torch.div(residual[run], inflation, out=excess).square_().sub_(free)
                moments += terms[:2].sum((1, 2))
            variance = (moments[0] / moments[1].clamp_min_(1e-6)).clamp_(0, 10)
        return variance


def unit_evidence(block: Block, tiles: Tiles, fit: Coefficients, n_niches: int, own: OwnShare) -> Evidence:
    """One scoring step from the shared fit for each unit. The niches are the design's last columns."""
    design, cells = block.design, working_values(block, fit)
    information, scores, tile_residuals = cells.information, cells.scores, [tiles.sums(r)[0] for r in cells.residuals]
    variance = tiles.variance(tiles.sums(cells.weights)[0], tile_residuals[0], information[:, 0])

    n_columns = len(design.columns)
    for run in tiles.slabs.runs(block.n_genes * n_columns // 4):
        sums, stratum = tiles.sums(cells.weights, run, n_columns), tiles.slabs.group[run]
        root_shrinkage = sums[0].mul(variance).add_(1).div_(variance).rsqrt_()
        information.index_add_(0, stratum, _pair_sums(sums.mul_(root_shrinkage)), alpha=-1)
        for score, residual in zip(scores, tile_residuals, strict=False):
            taken_up = sums.mul(root_shrinkage * residual[run]).sum(2)
            score.index_add_(0, stratum, taken_up.double().transpose(0, 1), alpha=-1)

    # A stratum with no counts says nothing of slopes.
    has_counts = (block.totals > 0)[:, None]
    information, scores = absorb_first(information.mul_(has_counts), scores.mul_(has_counts), INTERCEPT_RIDGE)
    information, scores = design.per_unit(information), torch.stack([design.per_unit(score) for score in scores])
    for _ in range(design.n_slopes - n_niches):
        information, scores = absorb_first(information, scores, NUISANCE_RIDGE)
    information = unpack(information)
    at_fit = (information.flatten(1, 2) @ by_gene(fit.slopes[-n_niches:])[..., None]).view(information.shape[:3])
    return own.evidence(information, at_fit, by_gene(scores[0]), by_gene(scores[1]), variance.double())


@dataclass(frozen=True)
class WorkingValues:
    """The model linearised at some coefficients, with the cells taken for independent."""

    weights: Tensor  # (slabs, length, genes)
    residuals: list[Tensor]  # (slabs, length, genes), times the weights; then the part that leaked in, if any
    information: Tensor  # (strata, pairs of columns, genes)
    scores: Tensor  # (2, strata, columns, genes): the score, and the part of it that leaked in


def working_values(block: Block, at: Coefficients) -> WorkingValues:
    design, n_parts = block.design, 1 if block.leaked is None else 2
    weights, *residuals = large_array(design.columns, (1 + n_parts, *block.counts.shape))
    information = design.slabs.zeros(design.upper.shape[1], block.n_genes)
    scores = information.new_zeros((2, len(information), len(design.columns), block.n_genes))
    terms = list(
        map(Terms, block.scratch(1, lambda one: one[0]), block.split(residuals[0]), block.split(weights), strict=True)
    )
    for run, own, products in zip(block.linearise(at, terms), terms, block.products(), strict=True):
        run.add(information, products.view(-1, *own.weight.shape[:2]).transpose(0, 1) @ own.weight)
        run.project(scores[0], own.residual)
        if block.leaked is not None:
            run.project(scores[1], residuals[1][run.slabs].copy_(block.leaked[run.slabs]).div_(own.inflation))
    return WorkingValues(weights, residuals, information, scores)


def _pair_sums(values: Tensor) -> Tensor:
    """From (columns, slabs, length, genes), each slab's sums of products of columns (slabs, pairs, genes)."""
    sizes, products = list(range(len(values), 0, -1)), torch.empty_like(values)
    packed = values.new_empty((sum(sizes), values.shape[1], values.shape[3]))
    for i, (row, sums) in enumerate(zip(values, packed.split_with_sizes(sizes), strict=True)):
        torch.sum(torch.mul(row, values[i:], out=products[i:]), 2, out=sums)
    return packed.double().transpose(0, 1)
