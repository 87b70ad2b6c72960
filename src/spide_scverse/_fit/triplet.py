"""One triplet, patient by patient, recomputed from its counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spide_scverse._arrays import Array, members
from spide_scverse._cells.evidence import Evidence
from spide_scverse._fit.blocks import fit_cells, working_responses
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.record import Fit
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.least_squares import UnitDesign, Weighted, mean_slopes, weigh

MIN_PRECISION = 1e-2
BINS = 5


@dataclass(frozen=True)
class Triplet:
    context: Context  # of this index type and bandwidth alone
    counts: Genes
    fit: Fit
    row: int
    niche: int
    contrast: int
    bandwidth: int

    @property
    def sigma(self) -> float:
        return float(self.fit.sigmas[self.bandwidth])

    def slopes(self) -> pd.DataFrame:
        """A row per fitted unit."""
        fit, cells, settings = self.fit, self.context.cells, self.context.settings
        (cell_fit,) = fit_cells(self.context, self.counts, self._shared, lambda fit: fit)
        weighted, from_end = cell_fit.weighted(), self.niche - len(fit.niche_names)
        column = len(cell_fit.variance) + from_end
        slope, error = _own_slopes(cell_fit.evidence, cell_fit.variance, mean_slopes(weighted)[0], column)
        without = _without_each(weighted, cell_fit.designs[self.contrast])[:, from_end].numpy()
        without = (without - self._typical[self.contrast]) / fit.contrasts["scale"].iloc[self.contrast]
        given = {"sample": True, "condition": settings.condition, "group": settings.interaction}
        units = fit.units.iloc[cells.units][[name for name, value in given.items() if value]]
        return units.reset_index(drop=True).assign(
            sigma=self.sigma,
            slope=(slope.numpy() - self._typical_per_unit) / self._sd,
            se=error.numpy() / self._sd,
            n_cells=np.bincount(cells.unit),
            mean_niche=cells.niches[0].level[:, self.niche],
            contrast=fit.contrasts["contrast"].iloc[self.contrast],
            estimate_without=without / self._sd,
        )

    def binned(self) -> Array:
        """Each unit's cells in bins of the niche (units, bins, 2): its centred log1p, and adjusted log expression.

        The adjustment is for all that the model holds, but this niche: sections, depth, covariates, leakage, the other
        niches and the typical gene's slope.
        """
        cells = self.context.cells
        weight, response = working_responses(self.context, self.counts, self._shared)
        columns, own = cells.columns(0), cells.nuisance.shape[1] + self.niche
        bins = np.full((len(cells.units), BINS, 2), np.nan)
        for unit, rows in enumerate(members(cells.unit)):
            w, x = weight[rows] + 1e-12, columns[rows, own]
            centred = columns[rows] - np.average(columns[rows], 0, w)
            slopes = np.linalg.solve(centred.T * w @ centred + np.eye(centred.shape[1]), centred.T * w @ response[rows])
            slopes[own] = self._typical_per_unit[unit]
            y = response[rows] - centred @ slopes
            for number, part in enumerate(filter(len, np.array_split(np.argsort(x), BINS))):
                bins[unit, number] = np.average(
                    [centred[part, own] * self._sd, y[part] - np.average(y, weights=w)], 1, w[part]
                )
        return bins

    @property
    def _shared(self) -> Shared:
        index, of_type = self.fit.genes.index[self.row], self.fit.index
        return Shared(of_type.leak_rate[index, self.context.cells.units], of_type.variances[index, [self.bandwidth]])

    @property
    def _sd(self) -> float:
        return self.fit.index.niche_sd[self.fit.genes.index[self.row], self.bandwidth, self.niche] or np.nan

    @cached_property
    def _typical(self) -> Array:
        """Per contrast."""
        contrasts = range(len(self.fit.contrasts))
        return np.array([self.fit.typical(contrast, self.bandwidth)[self.row, self.niche] for contrast in contrasts])

    @cached_property
    def _typical_per_unit(self) -> Array:
        units = self.context.cells.units
        condition = np.reshape([c.design[units, -1] for c in self.context.study.contrasts], (-1, len(units))).T
        return self._typical[0] + (condition - condition.mean(0)) @ self._typical[1:]


def _own_slopes(evidence: Evidence, variance: Tensor, mean: Tensor, niche: int) -> tuple[Tensor, Tensor]:
    """Each unit's slope on one niche and its error, while its slopes on the others vary around their means."""
    own = weigh(evidence.information, evidence.weighted_slopes, variance * (torch.arange(len(variance)) != niche))
    precision = own.precision[0, :, niche, niche]
    precision = torch.where(precision > MIN_PRECISION, precision, torch.nan)
    return mean[niche] + (own.slopes[0, :, niche] - own.precision[0, :, niche] @ mean) / precision, precision.rsqrt()


def _without_each(weighted: Weighted, design: UnitDesign) -> Tensor:
    """The estimates (units, niches) without each unit's patient."""
    estimates = []
    for patient in design.patient.unique():
        kept = (design.patient != patient)[:, None]
        without = Weighted(weighted.precision * kept[..., None], weighted.slopes * kept)
        estimates.append(across_patients(without, design, with_df=False).estimate[0])
    return torch.stack(estimates)[design.patient]
