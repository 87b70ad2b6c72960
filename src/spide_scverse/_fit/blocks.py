"""From a block of counts to estimates. Each function depends on its arguments alone, so it can run anywhere."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from spide_scverse._arrays import Array, chunks, join, middle
from spide_scverse._cells.block import Block
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.evidence import working_values
from spide_scverse._cells.idle_threads import map_with_help
from spide_scverse._cells.leakage import leak_rates
from spide_scverse._cells.model import Design, Leak
from spide_scverse._cells.solver import Solution, solve, solve_bandwidths
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.methods import ESTIMATORS, contrasts
from spide_scverse._fit.methods.cell_fit import CellFit
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.least_squares import mean_slopes

Result = TypeVar("Result")


@dataclass(frozen=True)
class Estimates:
    """The fields of `GeneFits` that come from the counts, and the mixed model's flat responses."""

    converged: Array
    dispersion: Array
    working_dispersion: Array
    tile_variance: Array
    estimate: Array
    model_variance: Array
    variance: Array
    df: Array
    reference_slope: Array
    flat: Array  # (genes, contrasts, bandwidths, 4 or 0): the estimate, its two variances and its df


def estimate_leak_rates(context: Context, genes: Genes) -> Array:
    """Each unit's leakage rate, from the middle bandwidth."""
    rate = np.zeros(len(context.cells.units), np.float32)
    if genes.counts.shape[1] == 0:
        return rate
    design = _design(context, middle(context.cells.niches), context.cells.stratum)
    parts = [genes[part] for part in chunks(genes.counts.shape[1], context.block_size)]
    leak = _leak(context, design, genes.profile, rate)
    blocks = [
        Block.of(design, some.counts, replace(leak, profile=leak.rate.new_tensor(some.profile))) for some in parts
    ]
    return leak_rates(blocks, [Histogram.of(some.counts) for some in parts]).cpu().numpy()


def fit_cells(context: Context, genes: Genes, shared: Shared, reduce: Callable[[CellFit], Result]) -> list[Result]:
    """Fit the genes, and `reduce` each bandwidth's evidence as soon as it is made, since it is large."""
    cells, settings = context.cells, context.settings
    is_tiled = settings.method in ("moderated", "sandwich")
    intercepts = cells.stratum if is_tiled else cells.unit
    designs = [_design(context, bandwidth, intercepts) for bandwidth in range(len(cells.niches))]
    leak = _leak(context, designs[0], genes.profile, shared.leak_rate) if shared.leak_rate.any() else None
    n_niches = len(cells.niches[0].sd)

    def solved(part: slice) -> tuple[list[Block], list[Solution]]:
        some, measured = genes[part], None
        counts = some.counts
        if not is_tiled and not some.measured.all():
            counts, measured = counts * some.measured[cells.unit], torch.tensor(some.measured, device=context.device)
        block = Block.of(designs[0], counts, leak and replace(leak, profile=leak.profile[..., part]))
        blocks = [replace(block, design=design, measured=measured) for design in designs]
        if settings.is_linear:
            return blocks, []
        return blocks, solve_bandwidths(
            blocks, Histogram.of(counts), settings.max_iter, settings.tol, n_niches, is_tiled
        )

    parts = map_with_help(solved, chunks(genes.counts.shape[1], context.block_size))

    def reduced(bandwidth: int) -> Result:
        blocks, solutions = [some[bandwidth] for some, _ in parts], [some[bandwidth] for _, some in parts if some]
        return reduce(ESTIMATORS[settings.method](context, bandwidth, blocks, solutions, shared))

    return map_with_help(reduced, range(len(designs)))


def estimate_genes(context: Context, genes: Genes, shared: Shared) -> tuple[Estimates, Shared]:
    """Every contrast at every bandwidth. Where `shared` has no variances yet, its pilot sets them."""
    n_niches = len(context.cells.niches[0].sd)

    def reduce(fit: CellFit) -> tuple[Estimates, Array]:
        variance = fit.variance.cpu().numpy()
        return _estimates(context, fit, n_niches), np.append(
            variance[0] * (len(variance) > n_niches), variance[-n_niches:]
        )

    estimates, variances = zip(*fit_cells(context, genes, shared, reduce), strict=True)
    stacked = join(estimates, lambda arrays, _: np.stack(arrays, min(arrays[0].ndim, 2)))
    return stacked, Shared(shared.leak_rate, np.stack(variances))


def patient_errors(context: Context, genes: Genes, shared: Shared, wanted: list[int]) -> Array:
    """Each patient's part in the error of some contrasts (genes, contrasts, bandwidths, niches, patients)."""
    n_niches = len(context.cells.niches[0].sd)

    def errors(fit: CellFit) -> Array:
        weighted = fit.weighted()
        results = [across_patients(weighted, fit.designs[number], with_df=False) for number in wanted]
        return _to_numpy(torch.stack([result.errors[:, -n_niches:] for result in results], 1))

    return np.stack(fit_cells(context, genes, shared, errors), 2)


def working_responses(context: Context, gene: Genes, shared: Shared) -> tuple[Array, Array]:
    """Each cell's weight and linearised log expression, less its intercept, for one gene at the first bandwidth."""
    cells, settings = context.cells, context.settings
    if context.is_normalised:
        return np.ones(len(cells.rows)), gene.counts[:, 0]
    design = _design(context, 0, cells.stratum)
    block = Block.of(design, gene.counts, _leak(context, design, gene.profile, shared.leak_rate))
    fit = solve(block, Histogram.of(gene.counts), settings.max_iter, settings.tol).coefficients
    is_cell = design.slabs.item < len(cells.rows)
    residuals = torch.empty_like(block.counts, dtype=torch.float32)
    weights = working_values(block, fit, residuals.__setitem__)[0]
    weight, residual = (_to_numpy(values)[is_cell, 0] for values in (weights, residuals))
    return weight, cells.columns(0) @ _to_numpy(fit.slopes[:, 0]) + residual / weight.clip(1e-12)


def _design(context: Context, bandwidth: int, intercepts: Array) -> Design:
    return Design.of(context.cells.columns(bandwidth), intercepts, context.cells.unit, context.device)


def _leak(context: Context, design: Design, profile: Array, rate: Array) -> Leak:
    on_device = (torch.as_tensor(np.ascontiguousarray(values), device=context.device) for values in (profile, rate))
    return Leak(design.slabs.spread(context.cells.reach), *on_device)


def _estimates(context: Context, fit: CellFit, n_niches: int) -> Estimates:
    weighted = fit.weighted()
    found = join(contrasts(context, fit, weighted), torch.stack, 1)
    columns = found.estimate, found.model_variance, found.variance, found.df
    slopes, flat = [v[..., -n_niches:] for v in columns], torch.cat([v[..., :-n_niches] for v in columns], -1)
    reference = torch.full_like(slopes[0][:, 1:], torch.nan)
    for number, contrast in enumerate(context.study.contrasts):
        if contrast.is_arm_difference:
            arm = torch.as_tensor(contrast.reference[context.cells.units], device=context.device)
            reference[:, number] = mean_slopes(weighted[:, arm])[:, -n_niches:]
    values = fit.dispersion, fit.working_dispersion, fit.evidence.tile_variance, *slopes, reference, flat
    return Estimates(fit.converged.cpu().numpy(), *map(_to_numpy, values))


def _to_numpy(values: Tensor) -> Array:
    return values.float().cpu().numpy()
