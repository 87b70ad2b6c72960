"""With many niches, a cheap first look at every gene, and the exact algebra for those that could be called.

The exact algebra costs the cube of the niches for each gene and patient, and most genes show nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import torch
from torch import Tensor

from spide_scverse._arrays import Array, chunks, each_field, join
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign, Coefficients
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.evidence import OwnShare, Tiles
from spide_scverse._cells.pools import Pools
from spide_scverse._cells.screen import class_evidence, gene_sums
from spide_scverse._cells.solver import solve
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.methods.estimator import GeneFit
from spide_scverse._stats.by_class import Classes, variance_by_class
from spide_scverse._stats.least_squares import UnitDesign

# The evidence takes up what is left of the intercepts and of depth, so their fit need not go far.
TOLERANCE = 300
# Times `tol`, for the exact algebra. Newton's method leaves about the square of its last step, and the evidence takes
# another.
REFIT_TOLERANCE = 1000


@dataclass(frozen=True)
class FirstLook:
    """Some genes at one bandwidth, as in `PatientEvidence`."""

    classes: Classes
    tile_variance: Tensor
    fit: GeneFit
    designs: list[UnitDesign]
    variance: Tensor


@dataclass(frozen=True)
class WithoutNiches:
    """One fit without the niches, which serves every bandwidth and group. It is made when it is first needed."""

    context: Context
    genes: Genes

    @cached_property
    def block(self) -> Block:
        cells = self.context.cells
        design = CellDesign.of(cells.nuisance, cells.stratum, cells.unit, self.context.device)
        return Block.of(design, self.genes.counts, self.genes.leaked)

    @cached_property
    def pools(self) -> Pools | None:
        cells = self.context.cells
        return Pools.of(cells.nuisance, cells.stratum, cells.unit, self.block.design)

    @cached_property
    def fitted(self) -> tuple[Coefficients, Tensor]:
        """With whether each gene converged."""
        fits = []
        for some in chunks(self.block.n_genes, self.context.block_size):
            block = self.pools.means(self.block[some]) if self.pools else replace(self.block[some], leaked=None)
            fits.append(
                solve(block, Histogram.of(self.genes.counts[:, some]), self.context.settings.max_iter, TOLERANCE)
            )
        return join([fit.coefficients for fit in fits], torch.cat, -1), torch.cat([fit.converged for fit in fits])

    def coefficients_of(self, genes: Array) -> Coefficients:
        return each_field(self.fitted[0], itemgetter((..., self.context.tensor(genes))))


def first_look(context: Context, start: WithoutNiches, shared: Shared) -> Iterator[FirstLook]:
    """At each bandwidth in turn."""
    cells, genes, (fit, converged) = context.cells, start.genes, start.fitted
    designs = [context.cell_design(bandwidth, cells.stratum) for bandwidth in range(len(cells.niches))]
    tiles = [Tiles.of(cells.tiles(bandwidth), cells.stratum, design) for bandwidth, design in enumerate(designs)]
    own = OwnShare.of(genes.totals, genes.leaked_totals, context.device)
    by_bandwidth = gene_sums(start.block, start.pools, fit, designs, tiles)
    of_genes = GeneFit(converged, fit.dispersion, torch.ones_like(fit.dispersion))
    for bandwidth, design in enumerate(designs):
        sums = by_bandwidth.pop(0)
        classes = class_evidence(design, tiles[bandwidth], sums, cells.n_niches, own)
        classes = [replace(one, information=context.coupled(one.information)) for one in classes]
        unit_designs = context.unit_designs(bandwidth)
        if shared.variances is None:
            pilot = context.tensor(shared.pilot)
            variance = variance_by_class(classes, unit_designs[0], pilot[converged[pilot]])
        else:
            variance = context.tensor(shared.variances[bandwidth, 1:])
        yield FirstLook(Classes.weighed(classes, variance), sums.tile_variance, of_genes, unit_designs, variance)
