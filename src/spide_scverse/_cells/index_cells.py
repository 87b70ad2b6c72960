"""The cells of one index type, in the order and with the columns that the solver takes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spide_scverse._arrays import Array, group_codes, group_means, per_group
from spide_scverse._model import Cohort

# Below this, what varies is the error of the kernel's grid.
MIN_NICHE_SD = 1e-3
# A tile's side. Niches that far apart are all but uncorrelated.
TILE_BANDWIDTHS = 3


@dataclass(frozen=True)
class NicheColumns:
    """The transformed niches of the index cells at one bandwidth."""

    sigma: float
    columns: Array  # (cells, niches): centred within strata, in SD
    sd: Array  # (niches,): 0 for a niche that does not vary
    mean: Array  # (units, niches), before centring

    @classmethod
    def of(cls, cohort: Cohort, sigma: float, rows: Array, stratum: Array, unit: Array) -> Self:
        stored = cohort.niche_values[sigma][rows]
        values = np.column_stack([niche.scaled(column) for niche, column in zip(cohort.niches, stored.T, strict=True)])
        return cls(sigma, *standardise(_centred(stratum, values), MIN_NICHE_SD), group_means(unit, values))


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
        rows = rows[np.lexsort((depth[rows], *cohort.xy[rows].T, cohort.stratum[rows]))]
        cell_type = int(cohort.cell_type[rows[0]])
        stratum, unit = group_codes(cohort.stratum[rows]), group_codes(cohort.unit[rows])
        sd = standardise(_centred(stratum, cohort.covariates[rows]), 1e-9)[1]
        nuisance = np.column_stack([np.log(depth[rows], dtype=float), cohort.covariates[rows][:, sd > 0] / sd[sd > 0]])
        centred, mean = _centred(stratum, nuisance), group_means(unit, nuisance)
        niches = [NicheColumns.of(cohort, sigma, rows, stratum, unit) for sigma in sigmas]
        units = per_group(unit, cohort.unit[rows])
        return cls(cell_type, rows, stratum, unit, units, cohort.xy[rows], depth[rows], centred, mean, niches)

    def with_niches_of(self, cohort: Cohort, donor: Array) -> Self:
        """The same cells, each with the niches of its donor."""
        niches = [NicheColumns.of(cohort, old.sigma, donor[self.rows], self.stratum, self.unit) for old in self.niches]
        return replace(self, niches=niches)

    @property
    def n_niches(self) -> int:
        return len(self.niches[0].sd)

    def columns(self, bandwidth: int) -> Array:
        return np.column_stack([self.nuisance, self.niches[bandwidth].columns])

    def tiles(self, bandwidth: int) -> Array:
        return group_codes(self.stratum, *(self.xy // (TILE_BANDWIDTHS * self.niches[bandwidth].sigma)).astype(int).T)

    def niche_varies(self, bandwidth: int) -> Array:
        """Whether each unit has enough of each niche to say anything of its slope (units, niches)."""
        return group_means(self.unit, self.niches[bandwidth].columns ** 2) > 1e-4


def _centred(stratum: Array, values: Array) -> Array:
    return values - group_means(stratum, values)[stratum]


def standardise(centred: Array, min_sd: float) -> tuple[Array, Array]:
    sd = np.sqrt((centred**2).mean(0))
    varies = sd >= min_sd
    return (centred / np.where(varies, sd, np.inf)).astype(np.float32), sd * varies
