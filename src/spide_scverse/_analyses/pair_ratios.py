"""Each patient's ratios of observed to expected neighbours, as they are and at the cohort's typical composition."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy import sparse
from tqdm import tqdm

from spide_scverse._arrays import Array, group_codes, members, membership, shares
from spide_scverse._cells.neighbours import Neighbours
from spide_scverse._model import Resources, Settings
from spide_scverse._run.threads import largest_first

# The scaling settles slowly where two types lie together far more than each does with itself.
SCALING_STEPS = 100
# Chance would give a patient less than one pair of neighbours, so their ratio is zero or huge.
MAX_VARIANCE = 1


@dataclass(frozen=True)
class TypedCells:
    """The cells, or spots, that take part."""

    xy: Array  # (cells, 2)
    weights: sparse.csr_array  # (cells, types)
    section: Array  # (cells,): a connected piece of tissue
    unit: Array  # (cells,)
    stratum: Array  # (cells,): within which labels are shuffled


@dataclass(frozen=True)
class Ratios:
    """Each is (bandwidths, types, niches, units)."""

    observed: Array
    standardised: Array
    precision: Array  # under shuffles; 0 where the unit says nothing

    @classmethod
    def of(cls, cells: TypedCells, counted: Array, n_units: int, settings: Settings, resources: Resources) -> Self:
        """`counted` (types, niches) says which types each niche sums."""
        amounts = np.zeros((n_units, len(counted)))
        amounts[: cells.unit.max() + 1] = (membership(cells.unit) @ cells.weights).toarray()
        observed, expected, variance = _by_unit(cells, n_units, settings.sigmas, resources)
        # A geometric mean gives a type that many patients lack little say.
        typical = shares(np.exp(np.log(shares(amounts + 0.5))[amounts.any(1)].mean(0)))
        standardised = observed * _to_composition(observed, expected, variance, typical)
        observed, standardised, expected, variance = (v @ counted for v in (observed, standardised, expected, variance))
        enough = (amounts >= settings.min_cells)[:, :, None] & (amounts @ counted >= settings.min_cells)[:, None]
        known = enough & (variance > 0) & (variance <= MAX_VARIANCE * expected**2)
        quotients = (observed, expected), (standardised, expected), (expected**2, variance)
        return cls(*(np.moveaxis(above / np.where(known, below, np.inf), 1, -1) for above, below in quotients))


def _by_unit(cells: TypedCells, n_units: int, sigmas: list[float], resources: Resources) -> Array:
    """The fields of `Neighbours` (3, bandwidths, units, types, types). Only cells of one unit are neighbours."""
    sums = np.zeros((3, len(sigmas), n_units, *(cells.weights.shape[1],) * 2))

    def fill(job: tuple[Array, int]) -> None:
        of_unit, bandwidth = job
        for part in members(group_codes(cells.section[of_unit])):
            rows = of_unit[part]
            one = Neighbours.of(
                cells.xy[rows], cells.weights[rows], group_codes(cells.stratum[rows]), sigmas[bandwidth]
            )
            sums[:, bandwidth, cells.unit[rows[0]]] += one.observed, one.expected, one.variance
        bar.update()

    jobs = list(product(members(cells.unit), range(len(sigmas))))
    with tqdm(total=len(jobs), desc="proximity", disable=not resources.progress, leave=False) as bar:
        largest_first(fill, jobs, resources.n_jobs, lambda job: len(job[0]))
    # Each pair of cells counts both ways, so only rounding tells the two orders of a pair of types apart.
    return (sums + sums.mT) / 2


def _to_composition(observed: Array, expected: Array, variance: Array, composition: Array) -> Array:
    """Factors that take each unit's table of neighbours to these shares of the types, and keep its odds ratios.

    Types compete for space, so more of one changes the ratios of all. But it multiplies only its own row and column of
    the table, which this undoes. A ratio counts as 1 as far as it is noise.
    """
    ratio = (observed * expected + variance + 1e-6) / (expected**2 + variance + 1e-6)
    factor = np.ones(ratio.shape[:-1])
    for _ in range(SCALING_STEPS):
        factor = np.sqrt(factor / np.matvec(ratio, factor * composition))
    return factor[..., None] * factor[..., None, :]
