"""Evidence at each unit's own coefficients, for the estimators that fit them. The design has one stratum per unit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from spide_scverse._arrays import each_field
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import Coefficients
from spide_scverse._cells.evidence import Evidence, OwnShare, working_values
from spide_scverse._cells.packed import by_gene, unpack

# On the log scale. A longer step leaves the range where the quadratic model holds.
MAX_RMS_STEP = 1.5
# A unit with no counts has an intercept far below, from which steps would be slow.
MAX_START_BELOW_MEAN = 3.0


@dataclass(frozen=True)
class UnitFit:
    """The columns are the intercept, depth, any covariates, then the niches."""

    coefficients: Tensor  # (genes, units, columns)
    dispersion: Tensor  # (genes,)
    information: Tensor  # (genes, units, columns, columns), over the working dispersion
    weighted_slopes: Tensor  # (genes, units, columns)
    leaked_score: Tensor  # (genes, units, columns)
    working_dispersion: Tensor  # (genes,)
    converged: Tensor  # (genes,)

    @classmethod
    def at(cls, block: Block, coefficients: Tensor, dispersion: Tensor) -> Self:
        by_unit = coefficients.permute(1, 2, 0).contiguous()
        at = Coefficients(by_unit[:, 0], by_unit[:, 1:], dispersion)
        cells = working_values(block, at)
        scale = working_dispersion(block, cells.residuals[0].square_().div_(cells.weights))
        information = unpack(_where_measured(block, cells.information / scale))
        score, leaked = (by_gene(_where_measured(block, values / scale)) for values in cells.scores)
        weighted_slopes = score + (information * coefficients[:, :, None]).sum(-1)
        converged = torch.zeros_like(scale, dtype=torch.bool)
        return cls(coefficients, dispersion, information, weighted_slopes, leaked, scale, converged)

    @classmethod
    def from_shared(cls, block: Block, fit: Coefficients) -> Self:
        """With the same slopes in every unit."""
        floor = fit.intercepts.exp().mean(0).log() - MAX_START_BELOW_MEAN
        slopes = fit.slopes.expand(len(fit.intercepts), -1, -1)
        coefficients = torch.cat([fit.intercepts.maximum(floor)[:, None], slopes], 1).permute(2, 0, 1).contiguous()
        return cls.at(block, coefficients, fit.dispersion)

    def evidence(self, own: OwnShare) -> Evidence:
        """The own counts' intercept lies below the fitted one, and the part that leaked in is expected."""
        share, on_intercept = own.by_unit[..., None], self.information[..., 0]
        at_fit = (self.information * self.coefficients[:, :, None]).sum(-1)
        leaked = self.leaked_score - (1 - share + share * share.log()) * on_intercept
        no_tiles = torch.zeros_like(self.dispersion)
        return own.evidence(self.information, at_fit, self.weighted_slopes - at_fit, leaked, no_tiles)

    def __getitem__(self, genes: Tensor) -> Self:
        return each_field(self, lambda values: values[genes])


def working_dispersion(block: Block, squared_residuals: Tensor) -> Tensor:
    """Pearson's statistic over its degrees of freedom."""
    slabs, is_cell = block.design.slabs, block.design.columns[0, :, None]
    squares, n_cells = slabs.total(is_cell @ squared_residuals), slabs.total(is_cell.sum(2, keepdim=True))
    df = _where_measured(block, n_cells - 1).sum((0, 1)) - block.design.n_slopes
    return (_where_measured(block, squares).sum((0, 1)) / df.clamp_min(1)).clamp_min(1e-3)


def _where_measured(block: Block, values: Tensor) -> Tensor:
    """Values (units, n, genes), with zero where a unit lacks a gene."""
    return values if block.measured is None else torch.where(block.measured[:, None], values, 0)


def refit_units(
    block: Block, start: UnitFit, target: Callable[[UnitFit, Tensor], Tensor], max_iter: int, tol: float
) -> UnitFit:
    """Move each gene to the `target` coefficients that its evidence asks for, until that promises less than `tol`.

    `target` is also told which of the block's genes it is given.
    """
    active = torch.arange(block.n_genes, device=start.converged.device)
    fit, current = start[active], start
    for _ in range(max_iter):
        step = target(current, active) - current.coefficients
        gain = ((current.information * step[:, :, None]).sum(-1) * step).sum(-1).clamp_min(0)
        fit.converged[active] = gain.sum(1) < tol
        kept = (gain.sum(1) >= tol).nonzero()[:, 0]
        if len(kept) == 0:
            break
        damping = (MAX_RMS_STEP * (current.information[..., 0, 0] / gain).sqrt()).clamp_max(1).nan_to_num(1)
        block, active = block if len(kept) == len(active) else block[kept], active[kept]
        current = UnitFit.at(block, (current.coefficients + damping[..., None] * step)[kept], current.dispersion[kept])
        for whole, part in zip(vars(fit).values(), vars(current).values(), strict=True):
            whole[active] = part
    return fit


def linear_units(block: Block, values: Tensor) -> UnitFit:
    """The evidence of ordinary least squares on `values` (slabs, length, genes), which are zero in the padding."""
    design = block.design
    packed, score = design.slabs.zeros(design.upper.shape[1]), design.slabs.zeros(len(design.columns), block.n_genes)
    for run, some, products in zip(block.runs, block.split(values), block.products(), strict=True):
        run.add(packed, products.view(-1, *some.shape[:2]).sum(-1).T)
        run.project(score, some)
    means = (score[:, 0] / packed[:, :1]).float()[design.slabs.group, None]
    scale = working_dispersion(block, (values - means).square_())
    information = unpack(_where_measured(block, packed[..., None] / scale))
    score = by_gene(_where_measured(block, score / scale))
    zeros = torch.zeros_like(score)
    return UnitFit(zeros, torch.zeros_like(scale), information, score, zeros, scale, scale.isfinite())
