"""The cell fit of the moderated and sandwich methods."""

import torch

from spide_scverse._arrays import join
from spide_scverse._cells.block import Block
from spide_scverse._cells.evidence import Tiles, unit_evidence
from spide_scverse._cells.idle_threads import map_with_help
from spide_scverse._cells.solver import Solution
from spide_scverse._fit.context import Context, Shared
from spide_scverse._fit.methods.cell_fit import CellFit, drop_failures, shared_variance


def fit_blocks(
    context: Context, bandwidth: int, blocks: list[Block], solutions: list[Solution], shared: Shared
) -> CellFit:
    """One scoring step from the condition-blind fit, with a random intercept per tile."""
    cells, n_niches = context.cells, len(context.cells.niches[bandwidth].sd)
    tiles = Tiles.of(cells.tiles(bandwidth), cells.stratum, blocks[0].design)
    fits = [solution.coefficients for solution in solutions]
    parts = map_with_help(lambda i: unit_evidence(blocks[i], tiles, fits[i], n_niches), range(len(blocks)))
    evidence = join(parts, torch.cat) if len(parts) > 1 else parts[0]
    converged = drop_failures(evidence, torch.cat([solution.converged for solution in solutions]))
    dispersion, designs = torch.cat([fit.dispersion for fit in fits]), context.unit_designs(bandwidth)
    variance = shared_variance(evidence, designs[0], shared, bandwidth)
    return CellFit(evidence, converged, dispersion, torch.ones_like(dispersion), designs, variance)
