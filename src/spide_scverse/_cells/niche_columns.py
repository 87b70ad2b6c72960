"""The niches of the index cells, as the columns that slopes are taken on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spide_scverse._arrays import Array, centred_within, group_means, members
from spide_scverse._model import Cohort, of_kind

# Below this, what varies is the error of the kernel's grid.
MIN_NICHE_SD = 1e-3
# As a share of a gradient's values. Below this, what varies is their rounding.
MIN_GRADIENT_SD = 1e-6
# So many curves in a sender's niche, beside the niche itself, follow any smooth response to its density.
N_CURVES = 3


@dataclass(frozen=True)
class NicheColumns:
    """At one bandwidth."""

    sigma: float
    columns: Array  # (cells, niches): centred within strata, in SD
    sd: Array  # (niches,): 0 for a niche that does not vary
    mean: Array  # (units, niches), before centring
    fixed: Array  # (cells, niches or 0): the columns of other niches, which are adjusted for and not tested

    @classmethod
    def of(cls, cohort: Cohort, sigma: float, rows: Array, stratum: Array, unit: Array, gradient_sigma: float) -> Self:
        """If the cohort asks for it, ligands and gradients keep only what the cell types' niches do not explain."""
        types, ligands = of_kind(cohort.niches, "type"), of_kind(cohort.niches, "ligand")
        values = _scaled(cohort, sigma, rows, np.append(types, ligands))
        columns, mean = centred_within(stratum, values), group_means(unit, values)
        if cohort.adjust and len(ligands):
            counted = [cohort.niches[number].types for number in types]
            sender = np.array([counted.index(cohort.niches[number].types) for number in ligands])
            columns[:, ligands] = _beyond_senders(values[:, types], columns[:, ligands], sender, stratum, unit)
        parts = [(*standardise(columns, MIN_NICHE_SD), mean)]
        for number in of_kind(cohort.niches, "gradient"):
            held = _scaled(cohort, gradient_sigma, rows, types)[:, : len(types) * cohort.adjust]
            parts.append(_gradient(_scaled(cohort, sigma, rows, number[None]), held, stratum, unit))
        columns, sd, mean = map(np.hstack, zip(*parts, strict=True))
        return cls(sigma, columns, sd, mean, columns[:, :0])

    def __getitem__(self, niches: slice | Array) -> Self:
        return replace(self, columns=self.columns[:, niches], sd=self.sd[niches], mean=self.mean[:, niches])

    def holding(self, n_niches: int) -> Self:
        """With the first so many niches held fixed."""
        return replace(self, fixed=self.columns[:, :n_niches])


def standardise(centred: Array, min_sd: float) -> tuple[Array, Array]:
    sd = np.sqrt((centred**2).mean(0))
    varies = sd > min_sd
    return (centred / np.where(varies, sd, np.inf)).astype(np.float32), sd * varies


def _scaled(cohort: Cohort, sigma: float, rows: Array, niches: Array) -> Array:
    stored = cohort.niche_values[sigma][rows]
    return np.column_stack([cohort.niches[number].scaled(stored[:, number]) for number in niches])


def _beyond_senders(types: Array, ligands: Array, sender: Array, stratum: Array, unit: Array) -> Array:
    """A ligand is a curved function of its sender's density, and so may be a gene that follows only that density."""
    senders, own = np.unique(sender, return_inverse=True)
    density, n_types = types[:, senders], types.shape[1]
    columns = centred_within(stratum, np.hstack([types, density**2, np.exp(-density), np.exp(-2 * density)]))
    curves = n_types + np.arange(N_CURVES * len(senders)).reshape(N_CURVES, -1).T
    used = np.hstack([np.tile(np.arange(n_types), (len(senders), 1)), curves])
    return _residuals(ligands, columns, unit, used, own)


def _gradient(values: Array, held: Array, stratum: Array, unit: Array) -> tuple[Array, Array, Array]:
    """Its column, SD and means. A cell with no value is put at the centre, where it says nothing of the slope."""
    known, column, mean = np.isfinite(values[:, 0]), np.zeros_like(values), np.zeros((unit[-1] + 1, 1))
    if not known.any():
        return *standardise(column, 0), mean
    values, held, stratum, unit = values[known], held[known], stratum[known], unit[known]
    every = np.arange(held.shape[1])[None]
    column[known] = _residuals(
        centred_within(stratum, values), centred_within(stratum, held), unit, every, np.zeros(1, int)
    )
    own = group_means(unit, values)[np.unique(unit)]
    mean[:] = own.mean()
    mean[np.unique(unit)] = own
    return *standardise(column, MIN_GRADIENT_SD * abs(values).max()), mean


def _residuals(values: Array, columns: Array, unit: Array, models: Array, model: Array) -> Array:
    """Of least squares within each unit. `models` (models, n) lists sets of columns, and each value has its `model`."""
    left, used, own = np.empty_like(values), models[model], np.arange(len(model))[:, None]
    for rows in members(unit):
        x, y = columns[rows], values[rows]
        gram, coefficients = x.T @ x, np.zeros((x.shape[1], len(model)))
        gram += np.diag(1e-9 * gram.diagonal() + 1e-3 * MIN_NICHE_SD**2 * len(rows) + 1e-30)
        inverse = np.linalg.inv(gram[models[:, :, None], models[:, None]])
        coefficients[used, own] = np.matvec(inverse[model], (x.T @ y)[used, own])
        left[rows] = y - x @ coefficients
    return left
