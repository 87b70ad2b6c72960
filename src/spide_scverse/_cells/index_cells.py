"""The cells of one index type, in the order and with the columns that the solver takes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spide_scverse._arrays import (
    Array,
    by_group,
    centred_within,
    group_codes,
    group_means,
    middle,
    per_group,
    stable_order,
)
from spide_scverse._cells.niche_columns import NicheColumns, standardise
from spide_scverse._model import Cohort

# A tile's side. Niches that far apart are all but uncorrelated.
TILE_BANDWIDTHS = 3


@dataclass(frozen=True)
class IndexCells:
    """Strata and units are numbered from 0, in ascending order."""

    cell_type: int
    rows: Array  # (cells,): positions in the cohort
    stratum: Array  # (cells,)
    unit: Array  # (cells,)
    units: Array  # (units,): positions in the study
    xy: Array  # (cells, 2)
    depth: Array  # (cells,)
    nuisance: Array  # (cells, 1 + covariates): log depth, then covariates in SD; centred within strata
    nuisance_mean: Array  # (units, 1 + covariates): the mean before centring
    niches: list[NicheColumns]

    @classmethod
    def of(cls, cohort: Cohort, rows: Array, depth: Array, sigmas: list[float]) -> Self:
        # The same order whatever order the cells came in, so that even the rounding is the same.
        rows = by_group(cohort.stratum, rows[stable_order(cohort.xy[rows, 1], depth[rows], cohort.xy[rows, 0])])
        cell_type = int(cohort.cell_type[rows[0]])
        stratum, unit = group_codes(cohort.stratum[rows]), group_codes(cohort.unit[rows])
        sd = standardise(centred_within(stratum, cohort.covariates[rows]), 1e-9)[1]
        nuisance = np.column_stack([np.log(depth[rows], dtype=float), cohort.covariates[rows][:, sd > 0] / sd[sd > 0]])
        centred, mean = centred_within(stratum, nuisance), group_means(unit, nuisance)
        niches = _niche_columns(cohort, sigmas, rows, stratum, unit)
        units = per_group(unit, cohort.unit[rows])
        return cls(cell_type, rows, stratum, unit, units, cohort.xy[rows], depth[rows], centred, mean, niches)

    def with_niches_of(self, cohort: Cohort, donor: Array) -> Self:
        """The same cells, each with the niches of its donor."""
        sigmas = [old.sigma for old in self.niches]
        return replace(self, niches=_niche_columns(cohort, sigmas, donor[self.rows], self.stratum, self.unit))

    @property
    def n_niches(self) -> int:
        return len(self.niches[0].sd)

    @property
    def n_fixed(self) -> int:
        return self.niches[0].fixed.shape[1]

    @property
    def n_untested(self) -> int:
        """The columns before the niches."""
        return self.nuisance.shape[1] + self.n_fixed

    def elements_per_gene(self, n_niches: int) -> int:
        """What a fit with so many niches holds at once."""
        return len(self.rows) + (int(self.stratum[-1]) + 1) * (self.nuisance.shape[1] + n_niches) ** 2

    def columns(self, bandwidth: int) -> Array:
        return np.column_stack([self.nuisance, self.niches[bandwidth].fixed, self.niches[bandwidth].columns])

    def tiles(self, bandwidth: int) -> Array:
        return group_codes(self.stratum, *(self.xy // (TILE_BANDWIDTHS * self.niches[bandwidth].sigma)).astype(int).T)

    def niche_varies(self, bandwidth: int) -> Array:
        """Whether each unit has enough of each niche to say anything of its slope (units, niches)."""
        return group_means(self.unit, self.niches[bandwidth].columns ** 2) > 1e-4


def _niche_columns(cohort: Cohort, sigmas: list[float], rows: Array, stratum: Array, unit: Array) -> list[NicheColumns]:
    """A gradient has no bandwidth, and is set against the cell types' niches at the middle one."""
    return [NicheColumns.of(cohort, sigma, rows, stratum, unit, sigmas[middle(sigmas)]) for sigma in sigmas]
