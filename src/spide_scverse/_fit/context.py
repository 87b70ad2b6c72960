"""What the blocks of an index type are given."""

from dataclasses import dataclass

import numpy as np
import torch

from spide_scverse._arrays import Array
from spide_scverse._fit.cohort import Settings
from spide_scverse._fit.index_cells import IndexCells
from spide_scverse._stats.least_squares import UnitDesign
from spide_scverse._stats.study import Regression, Study, condition_regression, pooled_regression


@dataclass(frozen=True)
class Context:
    cells: IndexCells
    study: Study
    settings: Settings
    device: torch.device
    block_size: int
    is_normalised: bool

    def unit_designs(self, bandwidth: int) -> list[UnitDesign]:
        """The pooled design, then one for each contrast."""
        study, units, level = self.study, self.cells.units, self.cells.niches[bandwidth].level
        conditions = (condition_regression(study, contrast, units, level)[0] for contrast in study.contrasts)
        regressions = pooled_regression(study, units), *conditions
        return [unit_design(regression, level.shape[1], self.device) for regression in regressions]


@dataclass(frozen=True)
class Genes:
    """Some genes of an index type."""

    counts: Array  # (index cells, genes)
    profile: Array  # (units, types, genes)
    measured: Array  # (units, genes)

    def __getitem__(self, genes: Array | slice) -> "Genes":
        positions = np.arange(self.counts.shape[1])[genes]
        if len(positions) == self.counts.shape[1]:
            return self
        return Genes(self.counts.take(positions, 1), self.profile[..., genes], self.measured[:, genes])


@dataclass(frozen=True)
class Shared:
    """What the pilot sets for all the genes of an index type."""

    leak_rate: Array  # (units,)
    variances: Array | None = None  # (bandwidths, 1 + niches): between units, of the intercept and of each slope
    pilot: Array | None = None  # until there are variances: the positions of the genes that are to set them


def unit_design(regression: Regression, n_niches: int = 1, device: torch.device | str = "cpu") -> UnitDesign:
    levels = np.zeros((len(regression.columns), n_niches, len(regression.levels)))
    for number, (niche, values) in enumerate(regression.levels.items()):
        levels[:, niche, number] = values
    columns = regression.columns
    arrays = levels, columns, np.arange(levels.shape[-1] + columns.shape[1] * n_niches)[-n_niches:], regression.patient
    dense, per_niche, tested, patient = (torch.as_tensor(array, device=device) for array in arrays)
    return UnitDesign(dense, per_niche, tested, patient, regression.paired)
