"""How much leaks, from how each type's markers follow that type's cells into the cells around them.

A neighbour's own counts are noisy, and share fields with the cell's. So rates are set by what follows the neighbours'
*presence* at each range, which is also all that can move a niche's slope.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from spide_scverse._arrays import Array, group_codes, group_means, members, shares
from spide_scverse._cells.transfer import Transfer
from spide_scverse._model import Cohort, Leakage

# The second round allows for what the neighbours have themselves received.
ROUNDS = 2
REWEIGHTINGS = 6
# How far the types' rates are expected to lie from each other and from zero, where the counts say little.
SD_BETWEEN_SOURCES, SD_OF_RATES = 0.1, 0.5
# No one gene tells a rate more closely than this, so a bright one that does not leak is outvoted.
SD_BETWEEN_GENES = 0.02
# A count over so many times a gene's so-manyth largest is an artefact, and is cut down.
OUTLYING, GROUPS = 10, 2048
# How far the factors of patients and of receiving types are expected to lie from 1.
SD_OF_FACTORS = 0.5
MAX_FACTOR = 5
# Chance gives a chi-squared below 1 per source. Below this, nothing is taken to leak.
MIN_GAIN_PER_SOURCE = 3
# With fewer cells, a type's regression on all the sources says nothing.
MIN_CELLS_PER_SOURCE = 4


@dataclass(frozen=True)
class Receivers:
    """The cells of one type. Sources are the types at the near range, then at the far one."""

    cell_type: int
    cells: Array  # positions in the transfer's rows, in order of unit
    unit: Array  # (cells,)
    exposure: Tensor  # (cells, sources): the cells within reach, centred within strata
    gram: Array  # (sources, sources)
    counts: Tensor  # (cells, genes)
    mean: Array  # (genes,)
    variance: Array  # (genes,)

    @classmethod
    def of(cls, cell_type: int, cells: Array, unit: Array, stratum: Array, exposure: Array, counts: Array) -> Self:
        centred = torch.from_numpy(exposure - group_means(stratum, exposure).astype(np.float32).take(stratum, 0))
        values = torch.from_numpy(counts).float()
        mean = values.mean(0).double().numpy()
        variance = values.square().mean(0).double().numpy() - mean**2 + 10 / len(cells)
        return cls(cell_type, cells, unit, centred, (centred.T @ centred).double().numpy(), values, mean, variance)

    def rows_of(self, values: Array) -> Tensor:
        return torch.from_numpy(values.take(self.cells, 0))

    def apart_from_own(self, profiles: Array, weight: Array) -> Array:
        """Profiles (..., genes) less the multiple of this type's own that they hold, since a cell's size gives that."""
        return profiles - (profiles @ (weight * self.mean))[..., None] * self.mean / (weight @ self.mean**2 + 1e-12)


def estimate_leakage(cohort: Cohort, transfer: Transfer, counts: Array, usable: Array, n_jobs: int) -> Leakage:
    """From the counts of some markers, in the order of the transfer's rows. Only `usable` cells are receivers."""
    n_types, n_units = len(cohort.types), len(cohort.study.units)
    cell_type, unit, stratum = (codes[transfer.rows] for codes in (cohort.cell_type, cohort.unit, cohort.stratum))
    # In the patches' order, so that not even the rounding depends on that of the table.
    order = np.concatenate([patch.rows for patch in transfer.patches])
    largest = OUTLYING * (_so_manyth_largest(counts.take(order, 0)) + 1.0)
    counts = np.minimum(counts, np.minimum(largest, counts.max()).astype(counts.dtype))
    presence = np.eye(n_types, dtype=np.uint8)[cell_type]
    exposure = np.hstack([transfer.received(presence, np.outer(on, np.ones(n_types)), n_jobs) for on in np.eye(2)])
    receivers = (order[own] for own in members(np.where(usable[transfer.rows], cell_type, -1)[order]))
    types = [
        Receivers.of(k, cells, unit[cells], group_codes(stratum[cells]), exposure.take(cells, 0), counts.take(cells, 0))
        for k, cells in enumerate(receivers)
        if len(cells) >= MIN_CELLS_PER_SOURCE * 2 * n_types
    ]
    profiles, reach = (
        np.stack([values.take(cells, 0).sum(0, float) / max(len(cells), 1) for cells in members(cell_type, n_types)])
        for values in (counts, exposure)
    )
    profiles, rates = np.tile(profiles, (2, 1)), np.zeros(2 * n_types)
    by_type, by_unit = np.ones(n_types), np.ones(n_units)
    moments = [(one.exposure.T @ one.counts).double().numpy() for one in types]
    for rounds_left in reversed(range(ROUNDS if types else 0)):
        rates, weights = _source_rates(types, moments, profiles, rates)
        if not rates.any():
            break
        leaked = transfer.received(counts, rates.reshape(2, -1), n_jobs)
        by_type, by_unit = _factors(types, leaked, weights, rates[:, None] * profiles, (n_types, n_units))
        for number, one in enumerate(types if rounds_left else ()):
            factor = torch.tensor(by_type[one.cell_type] * by_unit[one.unit, None], dtype=torch.float32)
            left = one.exposure.T @ one.rows_of(leaked).mul_(-factor).add_(one.counts)
            moments[number] = left.double().numpy() + one.gram @ (rates[:, None] * profiles)
    from_each = (reach * rates).reshape(n_types, 2, n_types).sum(1) * by_type[:, None]
    return Leakage(rates.reshape(2, -1), by_type, by_unit, from_each)


def _so_manyth_largest(counts: Array) -> Array:
    """Among the maxima of groups of cells that lie far apart, which are far quicker to sort."""
    whole = len(counts) // GROUPS * GROUPS
    maxima = np.vstack([counts[:whole].reshape(-1, GROUPS, counts.shape[1]).max(0, initial=0), counts[whole:]])
    return np.partition(maxima.T, -OUTLYING)[:, -OUTLYING]


def _source_rates(
    types: list[Receivers], moments: list[Array], profiles: Array, rates: Array
) -> tuple[Array, list[Array]]:
    """Non-negative rates, and each type's weights for the genes. A gene that the rates fit badly counts for little."""
    n_types = len(rates) // 2
    between = np.kron(np.eye(2), np.eye(n_types) - 1 / n_types)
    prior = between / SD_BETWEEN_SOURCES**2 + np.eye(len(rates)) / (n_types * SD_OF_RATES**2)
    inverses = [np.linalg.pinv(one.gram, 1e-5, hermitian=True) for one in types]
    ranks = [max(np.vdot(inverse, one.gram), 1) for inverse, one in zip(inverses, types, strict=True)]
    weights = [1 / one.variance for one in types]
    for _ in range(REWEIGHTINGS):
        information, score = prior.copy(), np.zeros(len(rates))
        for number, (one, moment, inverse) in enumerate(zip(types, moments, inverses, strict=True)):
            left = one.apart_from_own(moment - one.gram @ (rates[:, None] * profiles), weights[number])
            weights[number] = 1 / np.maximum(one.variance, (inverse @ left * left).sum(0) / ranks[number])
            weight = 1 / (1 / weights[number] + SD_BETWEEN_GENES**2 * one.gram.diagonal() @ profiles**2)
            distinct = one.apart_from_own(profiles, weight)
            information += one.gram * (distinct * weight @ distinct.T)
            score += (distinct * moment) @ weight
        root = np.linalg.cholesky(information + 1e-6 * np.diag(information.diagonal()))
        rates = nnls(root.T, np.linalg.solve(root, score))[0]
    is_clear = rates @ score > MIN_GAIN_PER_SOURCE * len(rates)
    return rates * is_clear, weights


def _factors(
    types: list[Receivers], leaked: Array, weights: list[Array], given: Array, shape: tuple[int, int]
) -> tuple[Array, Array]:
    """How much more than `leaked` each type and each unit receives. `given` is per cell of each source."""
    found, expected = np.zeros(shape), np.zeros(shape)
    for one, weight in zip(types, weights, strict=True):
        telling = torch.tensor(one.apart_from_own(given, weight) * weight, dtype=torch.float32)
        by_cell = one.exposure @ telling
        for totals, of in ((found, one.counts), (expected, one.rows_of(leaked))):
            totals[one.cell_type] = np.bincount(one.unit, torch.linalg.vecdot(of, by_cell), shape[1])
    expected = expected.clip(0)
    by_unit = _shrunk(found.sum(0), expected.sum(0))
    return _shrunk(found.sum(1), expected @ by_unit), by_unit


def _shrunk(found: Array, information: Array) -> Array:
    """Random-effects estimates of `found / information`, with a moment estimate of their spread."""
    variance, spread = 1 / (information + 1e-9), 0.0
    alone = found * variance
    for _ in range(3):
        weight = 1 / (variance + spread)
        common = (weight @ alone + SD_OF_FACTORS**-2) / (weight.sum() + SD_OF_FACTORS**-2)
        spread = float(np.clip(shares(weight**2) @ ((alone - common) ** 2 - variance), 0, 1))
    return (common + (alone - common) * spread / (spread + variance)).clip(0, MAX_FACTOR)
