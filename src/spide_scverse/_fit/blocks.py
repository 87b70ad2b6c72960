"""From a block of counts to estimates. Each function depends on its arguments alone, so it can run anywhere."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from spide_scverse._arrays import Array, chunks, join
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.evidence import Evidence, Tiles, unit_evidence
from spide_scverse._cells.leakage import leak_rates
from spide_scverse._cells.model import Block, Design, Leak, dense_counts
from spide_scverse._cells.solver import Solution, solve
from spide_scverse._fit.cohort import Settings
from spide_scverse._fit.index_cells import IndexCells
from spide_scverse._stats.across import UnitDesign, across_patients, mean_slopes, slope_variance, weigh
from spide_scverse._stats.study import Regression, Study, condition_regression, pooled_regression


@dataclass(frozen=True)
class Context:
    """What all the blocks of an index type are given."""

    cells: IndexCells
    study: Study
    settings: Settings
    device: torch.device
    block_size: int


@dataclass(frozen=True)
class Genes:
    """Some genes of an index type."""

    counts: sparse.csr_array  # (index cells, genes)
    profile: Array  # (units, types, genes)

    def __getitem__(self, genes: Array | slice) -> "Genes":
        everything = np.arange(self.counts.shape[1])
        if len(everything[genes]) == len(everything):
            return self
        return Genes(self.counts[:, genes], self.profile[..., genes])


@dataclass(frozen=True)
class CellFit:
    """A block at one bandwidth, with its cells reduced. A gene that did not converge has no information."""

    evidence: Evidence
    converged: Tensor
    dispersion: Tensor


@dataclass(frozen=True)
class Estimates:
    """The fields of `GeneFits` that come from the counts."""

    converged: Array
    dispersion: Array
    tile_variance: Array
    estimate: Array
    model_variance: Array
    sandwich_variance: Array
    df: Array
    reference_slope: Array


def estimate_leak_rates(context: Context, genes: Genes) -> Array:
    """Each unit's leakage rate, from the middle bandwidth."""
    rate = np.zeros(len(context.cells.units), np.float32)
    if genes.counts.shape[1] == 0:
        return rate
    design = _design(context, (len(context.cells.niches) - 1) // 2)
    block = Block(design, dense_counts(genes.counts, design.slabs))
    leak = _leak(context, design, genes.profile, rate)
    return leak_rates(block, leak, Histogram.of(genes.counts, context.device)).cpu().numpy()


def fit_cells(context: Context, genes: Genes, leak_rate: Array) -> Iterator[CellFit]:
    """Fit the genes and reduce them to evidence, one bandwidth after another."""
    cells, settings, design = context.cells, context.settings, _design(context, 0)
    leak = _leak(context, design, genes.profile, leak_rate) if leak_rate.any() else None
    blocks = []
    for part in chunks(genes.counts.shape[1], context.block_size):
        counts = genes[part].counts
        part_leak = leak and replace(leak, profile=leak.profile[..., part])
        blocks.append(
            (Block(design, dense_counts(counts, design.slabs), part_leak), Histogram.of(counts, context.device))
        )
    for bandwidth, niches in enumerate(cells.niches):
        design = _design(context, bandwidth) if bandwidth else design
        tiles = Tiles.of(cells.tiles(bandwidth), cells.stratum, design)
        solutions, evidence = [], []
        for block, histogram in blocks:
            at_bandwidth = replace(block, design=design)
            solutions.append(solve(at_bandwidth, histogram, settings.max_iter, settings.tol, n_held=len(niches.sd)))
            evidence.append(unit_evidence(at_bandwidth, tiles, solutions[-1].coefficients, len(niches.sd)))
        yield _without_failures(join(evidence, torch.cat), solutions)


def estimate_genes(
    context: Context, genes: Genes, leak_rate: Array, slope_variances: Array | None = None
) -> tuple[Estimates, Array]:
    """Every contrast at every bandwidth. With no `slope_variances` (bandwidths, niches), these genes set them."""
    estimates, variances = [], []
    for bandwidth, fit in enumerate(fit_cells(context, genes, leak_rate)):
        designs = unit_designs(context, bandwidth)
        if slope_variances is None:
            variance = slope_variance(fit.evidence.information, fit.evidence.weighted_slopes, designs[0])
        else:
            variance = torch.as_tensor(slope_variances[bandwidth], device=context.device)
        estimates.append(_across_patients(context, fit, designs, variance))
        variances.append(variance.cpu().numpy())
    stacked = join(estimates, lambda arrays, _: np.stack(arrays, min(arrays[0].ndim, 2)))
    return stacked, np.stack(variances)


def unit_designs(context: Context, bandwidth: int) -> list[UnitDesign]:
    """The pooled design, then one for each contrast."""
    study, units, level = context.study, context.cells.units, context.cells.niches[bandwidth].level
    n_niches = level.shape[1]

    def on_device(regression: Regression) -> UnitDesign:
        matrix = regression.values[:, None] * (regression.niche == np.arange(n_niches)[:, None])
        arrays = matrix, np.arange(len(regression.niche))[-n_niches:], regression.patient
        matrix, tested, patient = (torch.as_tensor(array, device=context.device) for array in arrays)
        return UnitDesign(matrix, tested, patient, regression.paired)

    conditions = (condition_regression(study, contrast, units, level)[0] for contrast in study.contrasts)
    return [on_device(regression) for regression in (pooled_regression(study, units, n_niches), *conditions)]


def _design(context: Context, bandwidth: int) -> Design:
    cells = context.cells
    return Design.of(cells.columns(bandwidth), cells.stratum, cells.unit, context.device)


def _leak(context: Context, design: Design, profile: Array, rate: Array) -> Leak:
    on_device = (torch.as_tensor(np.ascontiguousarray(values), device=context.device) for values in (profile, rate))
    return Leak(design.slabs.spread(context.cells.reach), *on_device)


def _without_failures(evidence: Evidence, solutions: list[Solution]) -> CellFit:
    converged = torch.cat([solution.converged for solution in solutions])
    converged &= (evidence.weighted_slopes.sum((1, 2)) + evidence.tile_variance).isfinite()
    for values in (evidence.information, evidence.weighted_slopes, evidence.tile_variance):
        values[~converged] = 0
    return CellFit(evidence, converged, torch.cat([solution.coefficients.dispersion for solution in solutions]))


def _across_patients(context: Context, fit: CellFit, designs: list[UnitDesign], variance: Tensor) -> Estimates:
    weighted = weigh(fit.evidence.information, fit.evidence.weighted_slopes, variance)
    contrasts = join([across_patients(weighted, design) for design in designs], torch.stack, 1)
    reference = torch.full_like(contrasts.estimate[:, 1:], torch.nan)
    for number, contrast in enumerate(context.study.contrasts):
        if contrast.is_arm_difference:
            arm = torch.as_tensor(contrast.reference[context.cells.units], device=context.device)
            reference[:, number] = mean_slopes(weighted[:, arm])
    values = fit.dispersion, fit.evidence.tile_variance, *vars(contrasts).values(), reference
    return Estimates(fit.converged.cpu().numpy(), *(value.float().cpu().numpy() for value in values))
