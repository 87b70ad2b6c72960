"""One triplet, patient by patient, recomputed from its counts."""

from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spide_scverse._analyses.resumed import resume
from spide_scverse._arrays import Array
from spide_scverse._cells.bins import adjusted_bins
from spide_scverse._cells.evidence import Evidence
from spide_scverse._fit.cell_fit import patient_evidence, working_responses
from spide_scverse._fit.context import Shared
from spide_scverse._fit.groups import Group
from spide_scverse._fit.stream import Request
from spide_scverse._model import Fitted, Resources, Triplet
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.least_squares import UnitDesign, Weighted, mean_slopes, weigh

# With less, a patient's slope has an error above 10.
MIN_PRECISION = 1e-2


class TripletByPatient:
    def __init__(self, fitted: Fitted, triplet: Triplet, resources: Resources) -> None:
        self.fit, (self.row, self.niche, self.contrast, self.bandwidth) = fitted.fit, triplet
        index = int(self.fit.genes.index[self.row])
        stream = resume(fitted, resources, [index], [self.bandwidth])
        ((self.counts,),) = stream.map([Request(0, fitted.columns[[self.row]], lambda _, genes: genes)])
        group = Group.with_niche(stream.contexts[0], self.niche)
        self.context, self._in_group = group.context, self.niche - group.niches.start
        self.shared = group.part_of(Shared(self.fit.index.variances[index, [self.bandwidth]]))
        self.sigma = float(self.fit.shown_sigma(np.array(self.bandwidth), np.array(self.niche)))
        self._typical = self.fit.centre[index, :, self.bandwidth, self.niche]
        self.sd = self.fit.index.niche_sd[index, self.bandwidth, self.niche] or np.nan

    def slopes(self) -> pd.DataFrame:
        """A row per fitted unit."""
        fit, cells, settings = self.fit, self.context.cells, self.context.settings
        (evidence,) = patient_evidence(self.context, self.counts, self.shared)
        weighted, from_end = evidence.weighted, self._in_group - cells.n_niches
        column = len(evidence.variance) + from_end
        slope, error = _own_slopes(evidence, evidence.variance, mean_slopes(weighted)[0], column)
        without = _without_each(weighted, evidence.designs[self.contrast])[:, from_end].numpy()
        without = (without - self._typical[self.contrast]) / fit.contrasts["scale"].iloc[self.contrast]
        given = {"sample": True, "condition": settings.condition, "group": settings.interaction}
        units = fit.units.iloc[cells.units][[name for name, value in given.items() if value]]
        return units.reset_index(drop=True).assign(
            sigma=self.sigma,
            slope=(slope.numpy() - self._typical_per_unit) / self.sd,
            se=error.numpy() / self.sd,
            n_cells=np.bincount(cells.unit),
            mean_niche=cells.niches[0].mean[:, self._in_group],
            contrast=fit.contrast_names[self.contrast],
            estimate_without=without / self.sd,
        )

    def binned(self) -> Array:
        """Each unit's cells in bins of the niche (units, bins, 2): its centred value, and adjusted log expression.

        The adjustment is for all that the model holds, but this niche: sections, depth, covariates, leakage, the other
        niches and the typical gene's slope.
        """
        cells = self.context.cells
        weight, response = working_responses(self.context, self.counts)
        own = cells.n_untested + self._in_group
        return adjusted_bins(cells.columns(0), own, self._typical_per_unit, response, weight, cells.unit) * (self.sd, 1)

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
    return mean[niche] + (
        own.weighted_slopes[0, :, niche] - own.precision[0, :, niche] @ mean
    ) / precision, precision.rsqrt()


def _without_each(weighted: Weighted, design: UnitDesign) -> Tensor:
    """The estimates (units, niches) without each unit's patient."""
    estimates = []
    for patient in design.patient.unique():
        kept = (design.patient != patient)[:, None]
        without = Weighted(weighted.precision * kept[..., None], weighted.weighted_slopes * kept)
        estimates.append(across_patients(without, design).estimate[0])
    return torch.stack(estimates)[design.patient]
