"""What the blocks of an index type are given."""

from dataclasses import dataclass

import numpy as np
import torch

from spide_scverse._arrays import Array
from spide_scverse._fit.cohort import Settings
from spide_scverse._fit.index_cells import IndexCells
from spide_scverse._stats.across import UnitDesign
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
        regressions = pooled_regression(study, units, level.shape[1]), *conditions
        return [unit_design(regression, self.device) for regression in regressions]


@dataclass(frozen=True)
class Genes:
    """Some genes of an index type."""

    counts: Array  # (index cells, genes)
    profile: Array  # (units, types, genes)

    def __getitem__(self, genes: Array | slice) -> "Genes":
        positions = np.arange(self.counts.shape[1])[genes]
        if len(positions) == self.counts.shape[1]:
            return self
        return Genes(self.counts.take(positions, 1), self.profile[..., genes])


@dataclass(frozen=True)
class Shared:
    """What the pilot sets for all the genes of an index type."""

    leak_rate: Array  # (units,)
    variances: Array | None = None  # (bandwidths, 1 + niches): between units, of the intercept and of each slope


def unit_design(regression: Regression, device: torch.device | str = "cpu") -> UnitDesign:
    n_niches = regression.niche.max() + 1
    matrix = regression.values[:, None] * (regression.niche == np.arange(n_niches)[:, None])
    arrays = matrix, np.arange(len(regression.niche))[-n_niches:], regression.patient
    matrix, tested, patient = (torch.as_tensor(array, device=device) for array in arrays)
    return UnitDesign(matrix, tested, patient, regression.paired)
