"""Evidence from spots, whose mean is the sum of their types' parts. Each part has its own levels and slopes.

A gene has a few parts: the types with most of its counts, and then all the others together.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from spide_scverse._cells.block import Block
from spide_scverse._cells.evidence import INTERCEPT_RIDGE, NUISANCE_RIDGE, Evidence, Tiles
from spide_scverse._cells.packed import pair_numbers, take_last

# The evidence takes up what is left of the levels, so their fit need not go far.
EM_STEPS = 10
# A type with fewer counts than this in a stratum has much the same share of the gene as in the cohort.
PRIOR_COUNTS = 5
# The dispersion only sets weights, so it is taken by moments, from this start.
FIRST_DISPERSION, DISPERSION_STEPS, DISPERSION_BOUNDS = 0.2, 2, (0.01, 100)


@dataclass(frozen=True)
class Mixture:
    """Some genes, fitted without the niches."""

    parts: Tensor  # (slabs, length, parts, genes): their shares of each spot's mean
    weights: Tensor  # (slabs, length, genes)
    residuals: Tensor  # (slabs, length, genes), times the weights
    log_levels: Tensor  # (strata, parts, genes), over those of the cohort
    dispersion: Tensor  # (genes,)

    @classmethod
    def of(cls, block: Block, exposure: Tensor, profiles: Tensor, part: Tensor) -> Self:
        """`exposure` is (slabs, length, types). The cohort's `profiles`, and each type's `part`, are (types, genes)."""
        slabs, counts = block.design.slabs, block.counts.float()
        exposed = slabs.total(exposure.sum(1)).float()[..., None]
        levels = prior = profiles * ((block.totals.float() + 1) / ((exposed * profiles).sum(1) + 1))[:, None]
        ratio = torch.empty_like(counts)
        for _ in range(EM_STEPS):
            torch.div(counts, torch.bmm(exposure, levels[slabs.group], out=ratio).clamp_min_(1e-12), out=ratio)
            levels = (levels * slabs.total(exposure.mT @ ratio).float() + PRIOR_COUNTS) / (
                exposed + PRIOR_COUNTS / prior
            )

        in_part = torch.nn.functional.one_hot(part).mT.float()
        parts = (exposure @ (levels[:, :, None] * in_part).flatten(2)[slabs.group]).unflatten(2, in_part.shape[1:])
        mean = parts.sum(2)
        parts /= mean[:, :, None].clamp_min(1e-12)
        # A stratum with no counts says nothing.
        mean *= (block.totals > 0)[slabs.group, None]
        residuals, dispersion = counts - mean, mean.new_tensor(FIRST_DISPERSION)
        for _ in range(DISPERSION_STEPS):
            damping = (1 + dispersion * mean).pow_(-2)
            excess, size = ((values * damping).sum((0, 1)) for values in (residuals.square() - mean, mean.square()))
            dispersion = (excess / size.clamp_min(1e-12)).clamp_(*DISPERSION_BOUNDS)
        inflation = 1 + dispersion * mean
        own, usual = (torch.einsum("skg,kpg->spg", values * exposed + 1e-9, in_part) for values in (levels, profiles))
        return cls(parts, mean / inflation, residuals / inflation, (own / usual).log().double(), dispersion.double())

    def evidence(self, block: Block, tiles: Tiles, n_niches: int) -> tuple[Evidence, Tensor]:
        """One scoring step from slopes of zero, with the parts' columns side by side for each niche.

        Then the same for each part's log level alone (genes, 2, units, parts): its precision, and that times it.
        """
        design, n_parts = block.design, self.parts.shape[2]
        information, score, tile_variance = self._by_stratum(block, tiles)
        identity = information.new_ones(n_parts).diag()
        inverse = torch.linalg.inv_ex(information[..., :n_parts, :n_parts] + INTERCEPT_RIDGE * identity)[0]
        precision = (1 / inverse.diagonal(0, -2, -1) - INTERCEPT_RIDGE).clamp_min_(0)
        log_levels = self.log_levels.mT + (inverse @ score[..., :n_parts, None])[..., 0]
        levels = design.per_unit(torch.stack([precision, precision * log_levels], 2)).permute(1, 2, 0, 3)

        information, score = map(design.per_unit, _absorbed(information, score, n_parts, INTERCEPT_RIDGE))
        absorbed = _absorbed(information, score, (design.n_slopes - n_niches) * n_parts, NUISANCE_RIDGE)
        information, score = (values.transpose(0, 1).contiguous() for values in absorbed)
        return Evidence(information, score, torch.zeros_like(score), tile_variance.double()), levels

    def _by_stratum(self, block: Block, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
        """The information (strata, genes, n, n) and the score on every column in every part, less the tiles' share."""
        design, (length, n_parts, n_genes), n_columns = block.design, self.parts.shape[1:], len(block.design.columns)
        slabs, by_slab, weighted = design.slabs, design.columns.transpose(0, 1), self.parts * self.weights[:, :, None]
        sizes, runs = list(range(n_parts, 0, -1)), slabs.runs(2 * n_parts * n_genes)
        n_pairs = sum(sizes)
        packed = weighted.new_zeros((slabs.n_groups, design.upper.shape[1], n_pairs * n_genes))
        score = slabs.zeros(n_columns, n_parts * n_genes)
        memory = weighted.new_empty((runs[-1].stop - runs[-1].start, length, n_pairs, n_genes))
        for run in runs:
            parts, columns, products = self.parts[run], by_slab[run], memory[: run.stop - run.start]
            # By diagonals, since torch is slow to broadcast over so few genes.
            for offset, diagonal in enumerate(products.split(sizes, 2)):
                torch.mul(weighted[run, :, : n_parts - offset], parts[:, :, offset:], out=diagonal)
            of_columns = columns.index_select(1, design.upper[0]).mul_(columns.index_select(1, design.upper[1]))
            packed.index_add_(0, slabs.group[run], of_columns @ products.flatten(2))
            score.index_add_(
                0, slabs.group[run], (columns @ (parts * self.residuals[run, :, None]).flatten(2)).double()
            )
        of_columns = pair_numbers(n_columns, packed.device).view(n_columns, -1)
        of_parts = _numbered_by_diagonal(n_parts, packed.device)
        place = (of_columns[:, None, :, None] * n_pairs + of_parts[:, None]).flatten()
        information = take_last(packed.view(len(packed), -1, n_genes).mT, place).unflatten(2, (n_columns * n_parts, -1))
        score = score.view(len(score), -1, n_genes).mT.contiguous()

        weight, residual = tiles.sums(self.weights)[0], tiles.sums(self.residuals)[0]
        variance = tiles.variance(weight, residual, tiles.slabs.total(weight.sum(1)))
        root_shrinkage = (variance / (1 + variance * weight)).sqrt_()
        for run in tiles.slabs.runs(n_columns * n_parts * n_genes):
            sums = tiles.sums(weighted.flatten(2), run, n_columns).unflatten(3, (n_parts, n_genes))
            sums = sums.mul_(root_shrinkage[run, :, None]).permute(1, 4, 0, 3, 2).flatten(2, 3)
            taken_up = sums @ (root_shrinkage[run] * residual[run]).mT[..., None]
            information.index_add_(0, tiles.slabs.group[run], sums @ sums.mT, alpha=-1)
            score.index_add_(0, tiles.slabs.group[run], taken_up[..., 0].double(), alpha=-1)
        return information.double(), score, variance


def _numbered_by_diagonal(n: int, device: torch.device) -> Tensor:
    """The pair that each entry of a symmetric matrix is, counting along the main diagonal first."""
    row = torch.arange(n, device=device)
    apart = (row[:, None] - row).abs()
    return apart * n - apart * (apart - 1) // 2 + row[:, None].minimum(row)


def _absorbed(information: Tensor, score: Tensor, n: int, ridge: float) -> tuple[Tensor, Tensor]:
    """Without the first n coefficients."""
    own, cross = information[..., :n, :n], information[..., :n, n:]
    # The second term covers float32 rounding between collinear parts.
    ratio = torch.linalg.inv_ex(own + (ridge + 1e-6 * own.diagonal(0, -2, -1)).diag_embed())[0] @ cross
    left = torch.baddbmm(*(v.flatten(0, 1) for v in (information[..., n:, n:], cross.mT, ratio)), alpha=-1)
    return left.unflatten(0, score.shape[:2]), score[..., n:] - (score[..., None, :n] @ ratio)[..., 0, :]
