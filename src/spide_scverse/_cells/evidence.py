"""Reduce the cells of each unit to an information matrix and a score for the niches' slopes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from spide_scverse._arrays import Array, per_group
from spide_scverse._cells.model import Block, Coefficients, Design, by_gene, unpack
from spide_scverse._cells.slabs import Slabs

NUISANCE_RIDGE = 1.0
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
    def of(cls, tile: Array, stratum: Array, design: Design) -> Self:
        """From each cell's tile, with tiles numbered in ascending order of stratum."""
        device = design.columns.device
        slabs = Slabs.of(per_group(tile, stratum), device)
        slot = np.flatnonzero(design.slabs.item.ravel() < len(tile))[np.argsort(tile, kind="stable")]
        sizes = np.append(np.bincount(tile), 0)[slabs.item.ravel()]
        slots, start = torch.as_tensor(slot, device=device), np.append(0, np.cumsum(sizes))
        return cls(slabs, slots, start, torch.as_tensor(start, device=device), design.columns.flatten(1)[:, slots])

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
    weights, residuals, information, score = working_values(block, fit.working())
    tile_weight, tile_residual = tiles.sums(weights)[0], tiles.sums(residuals)[0]
    del residuals
    variance = _tile_variance(tile_weight, tile_residual, information[tiles.slabs.group, :1].float())

    n_columns = len(design.columns)
    for run in tiles.slabs.runs(block.n_genes * n_columns // 4):
        sums = tiles.sums(weights, run, n_columns)
        shrunk = sums * (-variance / (1 + variance * sums[0]))
        pairs = torch.cat([(shrunk[i] * sums[i:]).sum(2) for i in range(n_columns)])
        tiles.slabs.add(information, run, pairs.transpose(0, 1))
        tiles.slabs.add(score, run, (shrunk * tile_residual[run]).sum(2).transpose(0, 1))

    # A stratum with no counts says nothing of slopes, even where leakage predicts some.
    has_counts = (block.stratum_totals() > 0)[:, None]
    information, score = _absorb_intercepts(design, information.mul_(has_counts), score.mul_(has_counts))
    information, score = _absorb_leading(information, score, design.n_slopes - n_niches)
    weighted_slopes = score + (information * fit.slopes[-n_niches:]).sum(2)
    return Evidence(by_gene(information), by_gene(weighted_slopes), variance.double())


def working_values(block: Block, working: Coefficients) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each cell's weight and residual, and each stratum's packed information and score for independent cells."""
    design = block.design
    weights, residuals = torch.empty_like(block.counts), torch.empty_like(block.counts)
    information = design.slabs.totals(design.upper.shape[1], block.n_genes)
    score = design.slabs.totals(len(design.columns), block.n_genes)
    for run in block.runs():
        own, mean = block.means(run, working)
        own_over_variance = (own / mean).div_((mean * working.dispersion).add_(1))
        torch.mul(own, own_over_variance, out=weights[run])
        torch.sub(block.counts[run], mean, out=residuals[run]).mul_(own_over_variance)
        design.slabs.add(information, run, torch.bmm(design.products(run).transpose(0, 1), weights[run]))
        design.project(score, run, residuals[run])
    return weights, residuals, information, score


def _tile_variance(weight: Tensor, residual: Tensor, stratum_weight: Tensor) -> Tensor:
    """The variance of the tiles' intercepts for each gene, by weighted moments."""
    free = (1 - weight / stratum_weight.clamp_min(1e-20)).clamp_min_(0).mul_(weight)
    excess, exposure = residual.square().sub_(free), free.mul_(weight)
    variance = weight.new_zeros(weight.shape[-1])
    for _ in range(TILE_VARIANCE_STEPS):
        damping = (weight * variance).add_(1).square_()
        variance = ((excess / damping).sum((0, 1)) / (exposure / damping).sum((0, 1)).clamp_min(1e-6)).clamp(0, 10)
    return variance


def _absorb_intercepts(design: Design, packed: Tensor, score: Tensor) -> tuple[Tensor, Tensor]:
    """From strata to units: information (units, slopes, slopes, genes) and score (units, slopes, genes)."""
    n_columns = len(design.columns)
    left, right = design.upper[:, n_columns:]
    mean = packed[:, :n_columns] / (packed[:, :1] + 1e-3)
    within = design.per_unit(packed[:, n_columns:].addcmul_(mean[:, left], packed[:, right], value=-1))
    score = design.per_unit(score[:, 1:] - mean[:, 1:] * score[:, :1])
    return unpack(within), score


def _absorb_leading(information: Tensor, score: Tensor, n_leading: int) -> tuple[Tensor, Tensor]:
    """Eliminate the unit's own slopes on depth and covariates, one column at a time."""
    for _ in range(n_leading):
        ratio = information[:, 1:, 0] / (information[:, :1, 0] + NUISANCE_RIDGE)
        score = score[:, 1:] - ratio * score[:, :1]
        information = information[:, 1:, 1:].addcmul_(ratio[:, :, None], information[:, :1, 1:].clone(), value=-1)
    return information, score
