"""The estimator of the moderated and sandwich methods."""

from dataclasses import replace
from itertools import repeat

import torch

from spide_scverse._arrays import chunks, join
from spide_scverse._cells.block import Block
from spide_scverse._cells.evidence import OwnShare, Tiles, unit_evidence
from spide_scverse._cells.solver import Solution
from spide_scverse._fit.methods.estimator import Estimator, GeneFit, PatientEvidence


class Tiled(Estimator):
    """One scoring step from the condition-blind fit, with a random intercept per tile."""

    fits_each_unit = False

    def evidence(
        self, bandwidth: int, blocks: list[Block], solutions: list[Solution], own: OwnShare
    ) -> PatientEvidence:
        cells, fits = self.context.cells, [solution.coefficients for solution in solutions]
        tiles = Tiles.of(cells.tiles(bandwidth), cells.stratum, blocks[0].design)
        shares = [own[genes] for genes in chunks(len(own.overall), self.context.block_size)]
        parts = list(map(unit_evidence, blocks, repeat(tiles), fits, repeat(cells.n_niches), shares))
        evidence = join(parts, torch.cat) if len(parts) > 1 else parts[0]
        evidence = replace(evidence, information=self.context.coupled(evidence.information))
        converged, dispersion = torch.cat([one.converged for one in solutions]), torch.cat([f.dispersion for f in fits])
        return self.between_patients(bandwidth, evidence, GeneFit(converged, dispersion, torch.ones_like(dispersion)))
