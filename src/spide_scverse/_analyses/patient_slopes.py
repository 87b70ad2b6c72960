"""Triplets, patient by patient, recomputed from their counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spide_scverse._analyses.resumed import resume
from spide_scverse._arrays import Array, group_codes, members
from spide_scverse._cells.bins import adjusted_bins
from spide_scverse._fit.cell_fit import patient_evidence, working_responses
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.groups import Group
from spide_scverse._fit.methods.estimator import PatientEvidence
from spide_scverse._fit.stream import Request
from spide_scverse._model import Fit, Fitted, Resources, Triplet, of_kind
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.least_squares import UnitDesign, Weighted, mean_slopes

# With less, a patient's slope has an error above 10.
MIN_PRECISION = 1e-2


@dataclass(frozen=True)
class Recorded:
    """What the fit learned of one index type."""

    variances: Array  # (bandwidths, 1 + niches)
    centre: Array  # (contrasts, bandwidths, niches)
    sd: Array  # (bandwidths, niches)

    @classmethod
    def of(cls, fit: Fit, index: int, bandwidths: list[int]) -> Self:
        variances, sd = (values[index, bandwidths] for values in (fit.index.variances, fit.index.niche_sd))
        return cls(variances, fit.centre[index][:, bandwidths], np.where(sd > 0, sd, np.nan))


class OwnSlopes:
    """Of some genes at one bandwidth, on a niche and on those that are fitted with it."""

    def __init__(self, context: Context, genes: Genes, recorded: Recorded, bandwidth: int, niche: int) -> None:
        group = Group.with_niche(context.only(bandwidth, np.arange(len(context.niches))), niche)
        self.context, self.genes, self.first = group.context, genes, group.niches.start
        self.shared = group.part_of(Shared(recorded.variances[[bandwidth]]))
        self.centre, self.sd = recorded.centre[:, bandwidth, group.niches], recorded.sd[bandwidth, group.niches]
        self.columns = self.context.evidence_columns(genes)

    @cached_property
    def evidence(self) -> PatientEvidence:
        (evidence,) = patient_evidence(self.context, self.genes, self.shared)
        return evidence

    @cached_property
    def typical(self) -> Array:
        """The typical gene's slopes (units, niches): those that give each contrast the centre that it had."""
        contrasts, units = self.context.study.contrasts, self.context.cells.units
        if not contrasts:
            return np.tile(self.centre, (len(units), 1))
        columns = np.column_stack([contrast.design[:, -1] for contrast in contrasts])
        estimated = np.stack([np.linalg.pinv(one.design - one.design.mean(0), 1e-9)[-1] for one in contrasts]) @ columns
        coefficients = np.linalg.lstsq(estimated, self.centre[1:], 1e-9)[0]
        return self.centre[0] + (columns[units] - columns[units].mean(0)) @ coefficients

    def at(self, gene: Array, niche: Array) -> Array:
        """The slopes and their errors (2, triplets, units), on the scale of the estimates."""
        own = niche - self.first
        slope, error = (values.cpu().numpy()[gene, :, self.columns[gene, own]] for values in _own_slopes(self.evidence))
        return np.stack([slope - self.typical.T[own], error]) / self.sd[own, None]


def slope_matrix(fitted: Fitted, row: Array, niche: Array, bandwidth: Array, resources: Resources) -> Array:
    """The slopes and their errors (2, units, triplets). A gene is read once for each index type."""
    fit, index, gene = fitted.fit, fitted.fit.genes.index[row], fitted.columns[row]
    found = np.full((2, len(fit.units), len(row)), np.nan)
    if not len(row):
        return found
    types, bandwidths = np.unique(index).tolist(), list(range(len(fit.sigmas)))
    stream, requests = resume(fitted, resources, types), []
    for number, own in enumerate(members(group_codes(index))):
        wanted = np.stack([own, gene[own], niche[own], bandwidth[own]])
        work = partial(_of_block, Recorded.of(fit, types[number], bandwidths), wanted)
        requests.append(Request(number, np.unique(gene[own]), work))
    for context, blocks in zip(stream.contexts, stream.map(requests), strict=True):
        for block in blocks:
            for triplets, values in block:
                found[:, context.cells.units, triplets[:, None]] = values
    return found


def _of_block(recorded: Recorded, wanted: Array, context: Context, genes: Genes) -> list[tuple[Array, Array]]:
    """`wanted` has each triplet's number, gene, niche and bandwidth."""
    number, gene, niche, bandwidth = wanted[:, np.isin(wanted[1], genes.positions)]
    group = np.where(niche < len(of_kind(context.niches, "type")), 0, niche)

    def by_group() -> Iterator[tuple[Array, Array]]:
        for own in members(group_codes(bandwidth, group)):
            chosen, among = np.unique(genes.positions.searchsorted(gene[own]), return_inverse=True)
            slopes = OwnSlopes(context, genes[chosen], recorded, bandwidth[own[0]], niche[own[0]])
            yield number[own], slopes.at(among, niche[own])

    return list(by_group())


class TripletByPatient:
    def __init__(self, fitted: Fitted, triplet: Triplet, resources: Resources) -> None:
        self.fit, (row, self.niche, self.contrast, bandwidth) = fitted.fit, triplet
        index = int(self.fit.genes.index[row])
        stream = resume(fitted, resources, [index], [bandwidth])
        ((counts,),) = stream.map([Request(0, fitted.columns[[row]], lambda _, genes: genes)])
        self._own = OwnSlopes(stream.contexts[0], counts, Recorded.of(self.fit, index, [bandwidth]), 0, self.niche)
        self._in_group = self.niche - self._own.first
        self.sigma = float(self.fit.shown_sigma(np.array(bandwidth), np.array(self.niche)))
        self.sd = self._own.sd[self._in_group]

    def slopes(self) -> pd.DataFrame:
        """A row per fitted unit."""
        fit, own, cells, settings = self.fit, self._own, self._own.context.cells, self._own.context.settings
        slope, error = own.at(np.array([0]), np.array([self.niche]))[:, 0]
        without = _without_each(own.evidence.weighted, own.evidence.designs[self.contrast]).numpy()
        without = without[:, own.columns[0, self._in_group]] - own.centre[self.contrast, self._in_group]
        given = {"sample": True, "condition": settings.condition, "group": settings.interaction}
        units = fit.units.iloc[cells.units][[name for name, value in given.items() if value]]
        return units.reset_index(drop=True).assign(
            sigma=self.sigma,
            slope=slope,
            se=error,
            n_cells=np.bincount(cells.unit),
            mean_niche=cells.niches[0].mean[:, self._in_group],
            contrast=fit.contrast_names[self.contrast],
            estimate_without=without / fit.contrasts["scale"].iloc[self.contrast] / self.sd,
        )

    def binned(self) -> Array:
        """Each unit's cells in bins of the niche (units, bins, 2): its centred value, and adjusted log expression.

        The adjustment is for all that the model holds, but this niche: sections, depth, covariates, leakage, the other
        niches and the typical gene's slope.
        """
        cells, typical = self._own.context.cells, self._own.typical[:, self._in_group]
        weight, response = working_responses(self._own.context, self._own.genes)
        own = cells.n_untested + self._in_group
        return adjusted_bins(cells.columns(0), own, typical, response, weight, cells.unit) * (self.sd, 1)


def _own_slopes(evidence: PatientEvidence) -> tuple[Tensor, Tensor]:
    """Each unit's slope on each column and its error, while its slopes on the others vary around their means.

    Taking one column's own variance out of the weights only rescales that column's row of them.
    """
    weighted = evidence.weighted
    mean, precision = mean_slopes(weighted)[:, None], weighted.precision.diagonal(0, -2, -1)
    residual = weighted.weighted_slopes - (weighted.precision @ mean[..., None])[..., 0]
    variance = 1 / precision - evidence.variance
    is_known = (precision > 0) & (variance < 1 / MIN_PRECISION)
    return (mean + residual / precision).where(is_known, torch.nan), variance.where(is_known, torch.nan).sqrt()


def _without_each(weighted: Weighted, design: UnitDesign) -> Tensor:
    """The estimates (units, niches) without each unit's patient."""
    estimates = []
    for patient in design.patient.unique():
        kept = (design.patient != patient)[:, None]
        without = Weighted(weighted.precision * kept[..., None], weighted.weighted_slopes * kept)
        estimates.append(across_patients(without, design).estimate[0])
    return torch.stack(estimates)[design.patient]
