"""What the work on a block of genes is given."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from spide_scverse._arrays import Array, each_field
from spide_scverse._cells.cell_model import CellDesign
from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._fit.parts import MAX_PARTS, parts_of
from spide_scverse._model import Niche, Settings, Study
from spide_scverse._stats.least_squares import UnitDesign
from spide_scverse._stats.regressions import condition_regression, pooled_regression, unit_design

# Of the exact algebra on an index type, as counted below. With less, a first look costs more than it saves.
MIN_WORK_TO_SCREEN = 5e6


@dataclass(frozen=True)
class Context:
    """What is the same for all the genes of an index type."""

    cells: IndexCells
    study: Study
    settings: Settings
    device: torch.device
    block_size: int
    is_normalised: bool
    index_type: str | None  # None for spots
    niches: list[Niche]
    n_genes: int  # on the panel
    error_bytes: int  # kept of the patients' parts in each estimate's error
    weights: Array | None = None  # (spots, types), for spots. They are all in every index type

    @property
    def n_parts(self) -> int:
        """Of a spot's mean, each with slopes of its own. A cell has one."""
        return 1 if self.weights is None else min(self.weights.shape[1], MAX_PARTS)

    @property
    def n_tests(self) -> int:
        """The last columns of the evidence: each part for the first niche, then for the second, and so on."""
        return self.cells.n_niches * self.n_parts

    def evidence_columns(self, genes: Genes) -> Array:
        """Those of this index type (genes, niches), counted from the end."""
        part = (
            np.zeros(len(genes.positions), int)
            if self.weights is None
            else parts_of(genes.by_type)[self.cells.cell_type]
        )
        return part[:, None] + np.arange(-self.n_tests, 0, self.n_parts)

    @property
    def is_screened(self) -> bool:
        """Whether the genes get a first look before the exact algebra."""
        work = len(self.cells.rows) * self.cells.n_niches + len(self.cells.units) * self.cells.n_niches**3
        can_be = self.settings.rules.estimator == "tiled" and self.weights is None
        return can_be and work * self.n_genes >= MIN_WORK_TO_SCREEN

    @property
    def are_joint(self) -> bool:
        """The cell types' niches adjust for each other. Any others are each tested alone."""
        return self.niches[0].kind == "type"

    def coupled(self, information: Tensor) -> Tensor:
        """Without the information between niches that are tested alone."""
        return information if self.are_joint else information.diagonal(0, -2, -1).diag_embed()

    def unit_designs(self, bandwidth: int) -> list[UnitDesign]:
        """The pooled design, then one for each contrast."""
        study, units, mean_niche = self.study, self.cells.units, self.cells.niches[bandwidth].mean
        mean_niche = mean_niche.repeat(self.n_parts, 1)
        conditions = (condition_regression(study, contrast, units, mean_niche)[0] for contrast in study.contrasts)
        regressions = pooled_regression(study, units), *conditions
        return [unit_design(regression, self.n_tests, self.device) for regression in regressions]

    def reference_arms(self) -> list[Tensor]:
        """For each of those designs, the units in its reference arm. There are none unless it compares two arms."""
        arms = (one.reference[self.cells.units] & one.is_arm_difference for one in self.study.contrasts)
        return [self.tensor(np.zeros(0, int)), *(self.tensor(np.flatnonzero(arm)) for arm in arms)]

    def cell_design(self, bandwidth: int, intercepts: Array) -> CellDesign:
        return CellDesign.of(self.cells.columns(bandwidth), intercepts, self.cells.unit, self.device)

    def only(self, bandwidth: int, niches: Array) -> Self:
        cells = replace(self.cells, niches=[self.cells.niches[bandwidth][niches]])
        return replace(self, cells=cells, niches=[self.niches[number] for number in niches])

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)


@dataclass(frozen=True)
class Genes:
    """Some genes of an index type."""

    positions: Array  # (genes,), in the panel
    measured: Array  # (units, genes)
    counts: Array  # (index cells, genes)
    leaked: Array | None  # (index cells, genes): the part of the counts that other types are taken to give
    totals: Array  # (units, genes)
    leaked_totals: Array  # (units, genes)
    by_type: Array  # (types, genes): the counts in each type, over the whole cohort

    def __getitem__(self, genes: slice | Array) -> Self:
        return each_field(self, lambda values: None if values is None else values[..., genes])


@dataclass(frozen=True)
class Shared:
    """What the pilot sets for all the genes of an index type."""

    variances: Array | None = None  # (bandwidths, 1 + niches): between units, of the intercept and of each slope
    pilot: Array | None = None  # until there are variances: the positions of the genes that are to set them
    bars: Array | None = None  # (bandwidths, contrasts): the p-value in a first look that sends a gene on
