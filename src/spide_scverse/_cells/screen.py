"""Evidence at slopes of zero, with each unit's information taken from a class of like genes.

A class is a model gene, so a gene's class depends on that gene alone. The scores are the gene's own. They cost the
number of niches per cell, where an information matrix costs its square.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from spide_scverse._cells.block import Block, Terms
from spide_scverse._cells.cell_model import CellDesign, Coefficients
from spide_scverse._cells.evidence import INTERCEPT_RIDGE, NUISANCE_RIDGE, OwnShare, Tiles
from spide_scverse._cells.packed import take_last
from spide_scverse._cells.pools import Pools

# The ratios between neighbouring classes: of a cell's weight, and of what a tile's intercept adds to its variance.
WEIGHT_STEP, TILE_STEP = 8.0, 3.0
# It only sets how a model gene's weights follow depth.
USUAL_DISPERSION = 0.3


@dataclass(frozen=True)
class Models:
    """A model gene for each class, on the first axis."""

    variance: Tensor  # (classes,): of the tiles' intercepts
    information: Tensor  # (classes, units, niches, niches)
    taken_up: Tensor  # (classes, tile slabs, slopes, length): of each tile's residual, by the intercepts
    on_nuisance: Tensor  # (classes, units, niches, other slopes): of their scores, by each unit's slopes on the others
    share: Tensor  # (classes, strata): of its unit's information, per unit of weight
    between_tiles: Tensor  # (classes, units): what the tiles' variance adds to the scores', over the information

    @classmethod
    def of(cls, design: CellDesign, tiles: Tiles, n_niches: int, weight: Tensor, inflation: Tensor) -> Self:
        columns, n_other = design.columns.permute(1, 2, 0), design.n_slopes - n_niches
        levels, level = weight.float().unique(return_inverse=True)
        weights = (columns[..., 1:2] * (1 - USUAL_DISPERSION * levels).clamp_min(0)).exp_() * columns[..., :1] * levels
        slopes = columns[..., 1:].contiguous()
        products = torch.stack([(slopes * one[..., None]).mT @ slopes for one in weights.unbind(-1)], 1)
        products = design.slabs.total(products)[:, level]

        # From here, (tile slabs, classes, columns, length) and (strata, classes, ...).
        variance, group = ((inflation - 1) / (weight * tiles.usual_size)).float(), tiles.slabs.group
        sums = tiles.sums(weights, n_columns=len(design.columns)).permute(1, 3, 0, 2)[:, level]
        kept = 1 / (1 + variance[:, None, None] * sums[:, :, :1])
        in_stratum = tiles.slabs.total((sums * kept).sum(-1, keepdim=True))
        mean = (in_stratum[:, :, 1:] / (in_stratum[:, :, :1] + INTERCEPT_RIDGE)).float()[group]
        taken_up = torch.addcmul(mean, sums[:, :, 1:], variance[:, None, None]).mul_(kept)
        by_stratum = products - tiles.slabs.total(taken_up @ sums[:, :, 1:].mT)
        whole = design.per_unit(by_stratum + by_stratum.mT).transpose(0, 1) / 2
        other, cross = whole[..., :n_other, :n_other], whole[..., :n_other, n_other:]
        on_nuisance = torch.linalg.solve_ex(other + NUISANCE_RIDGE * other.new_ones(n_other).diag(), cross)[0].mT

        trace = by_stratum.diagonal(0, -2, -1)[..., n_other:].sum(-1).clamp_min(0)
        in_unit = design.per_unit(trace) + 1e-30
        share = trace / in_unit[design.unit] / design.slabs.total(weights.sum(1))[:, level]
        left = (sums[:, :, 1:] - taken_up * sums[:, :, :1])[:, :, n_other:]
        between = design.per_unit(tiles.slabs.total(left.square_().sum((2, 3)))) / in_unit
        information = whole[..., n_other:, n_other:] - on_nuisance @ cross
        return cls(variance, information, taken_up.transpose(0, 1), on_nuisance.float(), share.T, between.T)


@dataclass(frozen=True)
class GeneClass:
    """The `Evidence` of genes whose information is a number times the class's."""

    genes: Tensor  # positions in the block
    information: Tensor  # (units, niches, niches), in float64
    scale: Tensor  # (units, 1, genes)
    responses: Tensor  # (2, units, niches, genes): the weighted slopes, and their correction

    def slopes_of(self, kept: Tensor) -> Self:
        """Some of the genes, by their positions in the class, without the correction."""
        scale, slopes = (take_last(values, kept) for values in (self.scale, self.responses[:1]))
        return type(self)(self.genes[kept], self.information, scale, slopes)


@dataclass(frozen=True)
class GeneSums:
    """All that the first look needs of the cells, with the genes on the last axis."""

    weights: Tensor  # (strata, genes)
    scores: Tensor  # (2, units, slopes, genes): the score, and the part of it that leaked in
    tile_residuals: Tensor  # (2 or 1, tile slabs, length, genes): likewise
    tile_variance: Tensor  # (genes,)


def gene_sums(
    block: Block, pools: Pools | None, at: Coefficients, designs: list[CellDesign], tiles: list[Tiles]
) -> list[GeneSums]:
    """At each bandwidth, from one pass over the block at the fit without the niches."""
    cells, n_terms, zeros = block.design, 2 if block.leaked is None else 3, block.design.columns.new_zeros
    scores = [zeros((2, cells.n_units, design.n_slopes, block.n_genes)) for design in designs]
    in_tiles = [zeros((n_terms, own.slabs.item.size + 1, block.n_genes)) for own in tiles]
    # A stratum with no counts says nothing of slopes.
    has_counts = (block.totals > 0).float()
    into, summed = zip(*block.scratch(4, lambda four: (Terms(four[3], four[1], four[0]), four[:n_terms])), strict=True)
    runs = pools.linearise(block, at, into) if pools else block.linearise(at, into)
    for run, terms, values, unit in zip(runs, into, summed, block.split(cells.unit[cells.slabs.group]), strict=True):
        if block.leaked is not None:
            values[2].copy_(block.leaked[run.slabs]).div_(terms.inflation).mul_(has_counts[run.stratum, None])
        for design, own, by_unit, by_tile in zip(designs, tiles, scores, in_tiles, strict=True):
            columns, tile = design.columns[1:, run.slabs].transpose(0, 1), own.of_slot[run.slabs].flatten()
            for totals, residuals in zip(by_unit, values[1:], strict=False):
                totals.index_add_(0, unit, columns @ residuals)
            for totals, by_slot in zip(by_tile, values.flatten(1, 2), strict=True):
                totals.index_add_(0, tile, by_slot)

    def finished(own: Tiles, by_unit: Tensor, by_tile: Tensor) -> GeneSums:
        by_tile = by_tile[:, :-1].unflatten(1, own.slabs.item.shape)
        weights = own.slabs.total(by_tile[0].sum(1)).nan_to_num_(0).mul_(has_counts)
        return GeneSums(weights, by_unit, by_tile[1:], own.variance(by_tile[0], by_tile[1], weights).nan_to_num(0))

    return list(map(finished, tiles, scores, in_tiles, strict=True))


def class_evidence(design: CellDesign, tiles: Tiles, sums: GeneSums, n_niches: int, own: OwnShare) -> list[GeneClass]:
    variance, classes, n_other = sums.tile_variance, [], design.n_slopes - n_niches
    weight = (sums.weights.sum(0) / len(tiles.slot)).clamp(1e-4, 1e4)
    steps = _nearest_power(weight, WEIGHT_STEP), _nearest_power(1 + variance * weight * tiles.usual_size, TILE_STEP)
    kinds, member, sizes = torch.stack(steps).unique(dim=1, return_inverse=True, return_counts=True)
    models, order, sizes = Models.of(design, tiles, n_niches, *kinds), member.argsort(), sizes.tolist()

    ratio = design.per_unit(sums.weights * models.share[member].T)
    # Where a gene's tiles vary more than its model's, its scores and its information both count for less.
    excess = (variance * ratio - models.variance[member]) * models.between_tiles[member].T
    share, trust = own.by_unit.T, (ratio > 0) / (1 + excess).clamp_min(0.1)
    factors = torch.stack([trust * share, trust * share * (share / own.overall - 1), trust * share**2 * ratio]).float()

    by_gene, unit_of_slab = (factors, sums.scores, *sums.tile_residuals), design.unit[tiles.slabs.group]
    parts = (take_last(values, order).split(sizes, -1) for values in by_gene)
    for number, (genes, factor, score, *residuals) in enumerate(zip(order.split(sizes), *parts, strict=True)):
        score = score.contiguous()
        for whole, residual in zip(score, residuals, strict=False):
            whole.index_add_(0, unit_of_slab, models.taken_up[number] @ residual, alpha=-1)
        found, leaked = score[:, :, n_other:] - models.on_nuisance[number] @ score[:, :, :n_other]
        on_own, on_diluted, scale = factor[:, :, None]
        responses = torch.stack([(found - leaked) * on_own, found * on_diluted + leaked * on_own])
        classes.append(GeneClass(genes, models.information[number], scale, responses))
    return classes


def _nearest_power(values: Tensor, base: float) -> Tensor:
    return base ** (values.log() / values.new_tensor(base).log()).round()
