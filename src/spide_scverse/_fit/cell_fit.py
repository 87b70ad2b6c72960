"""From the counts of some genes to each patient's evidence on their slopes."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import numpy as np
import torch

from spide_scverse._arrays import Array, chunks, each_field
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import Coefficients
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.evidence import OwnShare, working_values
from spide_scverse._cells.solver import solve, solve_bandwidths
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.methods import estimator_for
from spide_scverse._fit.methods.estimator import PatientEvidence
from spide_scverse._fit.methods.spots import spot_evidence
from spide_scverse._stats.across import to_numpy


def patient_evidence(
    context: Context, genes: Genes, shared: Shared, start: Coefficients | None = None
) -> Iterator[PatientEvidence]:
    """The evidence at each bandwidth in turn, since it is large. `start` is any fit without the niches."""
    if context.weights is not None:
        yield from spot_evidence(context, genes, shared)
        return
    cells, settings, estimator = context.cells, context.settings, estimator_for(context, shared)
    intercepts = cells.unit if estimator.fits_each_unit else cells.stratum
    designs = [context.cell_design(bandwidth, intercepts) for bandwidth in range(len(cells.niches))]
    own = OwnShare.of(genes.totals, genes.leaked_totals, context.device)
    blocks, solutions, n_last = [], [], cells.n_fixed + cells.n_niches
    for part in chunks(genes.counts.shape[1], context.block_size):
        some, measured = genes[part], None
        counts = some.counts
        if estimator.fits_each_unit and not some.measured.all():
            counts, measured = counts * some.measured[cells.unit], context.tensor(some.measured)
        block = Block.of(designs[0], counts, some.leaked)
        blocks.append([replace(block, design=design, measured=measured) for design in designs])
        if not settings.is_linear:
            limits, hold = (settings.max_iter, settings.tol), not estimator.fits_each_unit
            known = start and each_field(start, itemgetter((..., part)))
            solutions.append(solve_bandwidths(blocks[-1], Histogram.of(counts), *limits, n_last, hold, known))
    for bandwidth in range(len(designs)):
        yield estimator.evidence(
            bandwidth, [one[bandwidth] for one in blocks], [one[bandwidth] for one in solutions], own
        )


def working_responses(context: Context, gene: Genes) -> tuple[Array, Array]:
    """Each cell's weight and linearised log own expression, less its intercept, for one gene at the first bandwidth."""
    cells, settings = context.cells, context.settings
    if context.is_normalised:
        return np.ones(len(cells.rows)), gene.counts[:, 0]
    design = context.cell_design(0, cells.stratum)
    block = Block.of(design, gene.counts, gene.leaked)
    fit = solve(block, Histogram.of(gene.counts), settings.max_iter, settings.tol).coefficients
    is_cell = design.slabs.item < len(cells.rows)
    working = working_values(block, fit)
    weight, residual, *leaked = (to_numpy(values)[is_cell, 0] for values in (working.weights, *working.residuals))
    own = OwnShare.of(gene.totals, gene.leaked_totals, torch.device("cpu")).by_unit[0].numpy()[cells.unit]
    own_residual = (residual - sum(leaked) + (1 - own) * weight) / own
    return weight, cells.columns(0) @ to_numpy(fit.slopes[:, 0]) + own_residual / weight.clip(1e-12)
