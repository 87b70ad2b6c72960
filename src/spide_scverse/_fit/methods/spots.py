"""The estimator of the moderated and sandwich methods for spots."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from spide_scverse._arrays import chunks, join
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign
from spide_scverse._cells.evidence import Tiles
from spide_scverse._cells.mixture import Mixture
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.methods.estimator import GeneFit, PatientEvidence
from spide_scverse._fit.methods.tiled import Tiled
from spide_scverse._fit.parts import parts_of

# So many values at a time stay in a CPU's cache, unless that would leave too few genes to be worth a pass.
PART_ELEMENTS, MIN_PART_GENES = {"cpu": 2**21, "cuda": 2**40}, 16


def spot_evidence(context: Context, genes: Genes, shared: Shared) -> Iterator[PatientEvidence]:
    """At each bandwidth in turn. They share one fit, without the niches."""
    cells = context.cells
    designs = [context.cell_design(bandwidth, cells.stratum) for bandwidth in range(len(cells.niches))]
    tiles = [Tiles.of(cells.tiles(bandwidth), cells.stratum, design) for bandwidth, design in enumerate(designs)]
    exposure, profiles, part = mixture_inputs(context, designs[0], genes)
    found, dispersions = [], []
    size = max(PART_ELEMENTS[context.device.type] // (context.n_parts * len(cells.rows)), MIN_PART_GENES)
    for some in chunks(len(genes.positions), min(size, context.block_size)):
        block = Block.of(designs[0], genes.counts[:, some])
        mixture = Mixture.of(block, exposure, profiles[:, some], part[:, some])
        at_each = zip(designs, tiles, strict=True)
        found.append([mixture.evidence(replace(block, design=d), t, cells.n_niches) for d, t in at_each])
        dispersions.append(mixture.dispersion)
    dispersion = torch.cat(dispersions)
    fit = GeneFit(dispersion.isfinite(), dispersion, torch.ones_like(dispersion))
    for bandwidth in range(len(designs)):
        evidence, levels = zip(*(of_block.pop(0) for of_block in found), strict=True)
        between = Tiled(context, shared).between_patients(bandwidth, join(evidence, torch.cat), fit)
        yield replace(between, levels=torch.cat(levels))


def mixture_inputs(context: Context, design: CellDesign, genes: Genes) -> tuple[Tensor, Tensor, Tensor]:
    """What `Mixture.of` takes beside the counts."""
    assert context.weights is not None
    exposure = context.weights * context.cells.depth[:, None]
    profiles = context.tensor(genes.by_type / exposure.sum(0).clip(1e-9)[:, None]).float()
    return design.slabs.lay_out(exposure).float(), profiles, context.tensor(parts_of(genes.by_type))
