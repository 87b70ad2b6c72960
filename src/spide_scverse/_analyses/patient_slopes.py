"""Triplets, patient by patient, recomputed from their counts."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spide_scverse._analyses.resumed import resume
from spide_scverse._arrays import Array, each_field, group_codes, members
from spide_scverse._cells.bins import adjusted_bins
from spide_scverse._cells.block import Block
from spide_scverse._cells.mixture import Mixture
from spide_scverse._fit.cell_fit import patient_evidence, working_responses
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.groups import Group
from spide_scverse._fit.methods.estimator import PatientEvidence
from spide_scverse._fit.methods.spots import mixture_inputs
from spide_scverse._fit.stream import Request
from spide_scverse._model import Fitted, Resources, Triplet, of_kind
from spide_scverse._stats.across import across_patients, to_numpy
from spide_scverse._stats.least_squares import UnitDesign, Weighted, mean_slopes

# With less, a patient's slope has an error above 10.
MIN_PRECISION = 1e-2


@dataclass(frozen=True)
class Wanted:
    """Some triplets, with what the fit learned of each. Every field has a row per triplet."""

    number: Array
    gene: Array  # where it is now in the panel
    cell_type: Array
    niche: Array
    bandwidth: Array  # among those of the stream
    sd: Array
    centre: Array  # (triplets, contrasts): what was taken off the estimates

    @classmethod
    def of(cls, fitted: Fitted, row: Array, niche: Array, bandwidth: Array) -> Self:
        fit, index = fitted.fit, fitted.fit.genes.index[row]
        sd, centre = fit.index.niche_sd[index, bandwidth, niche], fit.centre[index, :, bandwidth, niche]
        if fit.has_spots:
            centre = centre + np.nan_to_num(fit.genes.correction[row, :, bandwidth, niche])
        places = np.arange(len(row)), fitted.columns[row], fit.index.cell_type[index], niche, bandwidth
        return cls(*places, np.where(sd > 0, sd, np.nan), centre)

    def __getitem__(self, triplets: Array) -> Self:
        return each_field(self, itemgetter(triplets))


class OwnSlopes:
    """Of triplets that have one bandwidth, and niches that are fitted together."""

    def __init__(self, context: Context, genes: Genes, variances: Array, wanted: Wanted) -> None:
        bandwidth = wanted.bandwidth[0]
        group = Group.with_niche(context.only(bandwidth, np.arange(len(context.niches))), wanted.niche[0])
        chosen, self.gene = np.unique(genes.positions.searchsorted(wanted.gene), return_inverse=True)
        self.context, self.genes, self.wanted = group.context, genes[chosen], wanted
        self.shared, self.niche = group.part_of(Shared(variances[[bandwidth]])), wanted.niche - group.niches.start
        self.column = np.zeros(len(self.gene), int)
        for cell_type in np.unique(wanted.cell_type).tolist():
            of_type = replace(self.context, cells=replace(self.context.cells, cell_type=cell_type))
            own = wanted.cell_type == cell_type
            self.column[own] = of_type.evidence_columns(self.genes)[self.gene[own], self.niche[own]]

    @cached_property
    def evidence(self) -> PatientEvidence:
        (evidence,) = patient_evidence(self.context, self.genes, self.shared)
        return evidence

    @cached_property
    def typical(self) -> Array:
        """The typical gene's slopes (units, triplets): those that give each contrast the centre that it had."""
        contrasts, units, centre = self.context.study.contrasts, self.context.cells.units, self.wanted.centre.T
        if not contrasts:
            return np.tile(centre, (len(units), 1))
        columns = np.column_stack([contrast.design[:, -1] for contrast in contrasts])
        estimated = np.stack([np.linalg.pinv(one.design - one.design.mean(0), 1e-9)[-1] for one in contrasts]) @ columns
        return centre[0] + (columns[units] - columns[units].mean(0)) @ np.linalg.pinv(estimated, 1e-9) @ centre[1:]

    def with_errors(self) -> Array:
        """(2, units, triplets), on the scale of the estimates."""
        slope, error = (values.cpu().numpy()[self.gene, :, self.column].T for values in _own_slopes(self.evidence))
        return np.stack([slope - self.typical, error]) / self.wanted.sd


def slope_matrix(fitted: Fitted, row: Array, niche: Array, bandwidth: Array, resources: Resources) -> Array:
    """The slopes and their errors (2, units, triplets). A gene is read once for each index type, or once for spots."""
    fit, wanted = fitted.fit, Wanted.of(fitted, row, niche, bandwidth)
    found = np.full((2, len(fit.units), len(row)), np.nan)
    if not len(row):
        return found
    types, among = np.unique(fit.genes.index[row] * (not fit.has_spots), return_inverse=True)
    stream, requests = resume(fitted, resources, types.tolist()), []
    for number, own in enumerate(members(among)):
        work = partial(_of_block, fit.index.variances[types[number]], wanted[own])
        requests.append(Request(number, np.unique(wanted.gene[own]), work))
    for context, blocks in zip(stream.contexts, stream.map(requests), strict=True):
        for triplets, values in chain(*blocks):
            found[:, context.cells.units[:, None], triplets] = values
    return found


def _of_block(variances: Array, wanted: Wanted, context: Context, genes: Genes) -> list[tuple[Array, Array]]:
    wanted = wanted[np.isin(wanted.gene, genes.positions)]
    group = np.where(wanted.niche < len(of_kind(context.niches, "type")), 0, wanted.niche)
    together = (wanted[own] for own in members(group_codes(wanted.bandwidth, group)))
    return [(own.number, OwnSlopes(context, genes, variances, own).with_errors()) for own in together]


class TripletByPatient:
    def __init__(self, fitted: Fitted, triplet: Triplet, resources: Resources) -> None:
        self.fit, (row, niche, self.contrast, bandwidth) = fitted.fit, triplet
        self._index = index = int(self.fit.genes.index[row])
        wanted = Wanted.of(fitted, np.array([row]), np.array([niche]), np.array([bandwidth]))
        stream = resume(fitted, resources, [index], [bandwidth])
        ((counts,),) = stream.map([Request(0, wanted.gene, lambda _, genes: genes)])
        variances = self.fit.index.variances[index, [bandwidth]]
        self._own = OwnSlopes(stream.contexts[0], counts, variances, replace(wanted, bandwidth=np.array([0])))
        self.sigma, self.sd = float(self.fit.shown_sigma(np.array(bandwidth), np.array(niche))), wanted.sd[0]

    def slopes(self) -> pd.DataFrame:
        """A row per fitted unit."""
        fit, own, cells, settings = self.fit, self._own, self._own.context.cells, self._own.context.settings
        slope, error = own.with_errors()[..., 0]
        without = _without_each(own.evidence.weighted, own.evidence.designs[self.contrast]).numpy()
        without = without[:, own.column[0]] - own.wanted.centre[0, self.contrast]
        given = {"sample": True, "condition": settings.condition, "group": settings.interaction}
        units = fit.units.iloc[cells.units][[name for name, value in given.items() if value]]
        return units.reset_index(drop=True).assign(
            sigma=self.sigma,
            slope=slope,
            se=error,
            n_cells=fit.index.n_cells[self._index, cells.units],
            mean_niche=cells.niches[0].mean[:, own.niche[0]],
            contrast=fit.contrast_names[self.contrast],
            estimate_without=without / fit.contrasts["scale"].iloc[self.contrast] / self.sd,
        )

    def binned(self) -> Array:
        """Each unit's cells in bins of the niche (units, bins, 2): its centred value, and adjusted log expression.

        The adjustment is for all that the model holds, but this niche: sections, depth, covariates, leakage, the other
        niches and the typical gene's slope.
        """
        own, context, cells = self._own, self._own.context, self._own.context.cells
        if context.weights is None:
            weight, response = working_responses(context, own.genes)
        else:
            slopes = mean_slopes(own.evidence.weighted).view(-1, context.n_parts).numpy()
            weight, response = _in_one_part(context, own.genes, slopes, own.column[0] % context.n_parts)
        column = cells.n_untested + own.niche[0]
        return adjusted_bins(cells.columns(0), column, own.typical[:, 0], response, weight, cells.unit) * (self.sd, 1)


def _in_one_part(context: Context, gene: Genes, slopes: Array, part: int) -> tuple[Array, Array]:
    """As `working_responses`, for one part of each spot. The others have their `slopes` (niches, parts)."""
    cells, design = context.cells, context.cell_design(0, context.cells.stratum)
    fit = Mixture.of(Block.of(design, gene.counts), *mixture_inputs(context, design, gene))
    is_spot = design.slabs.item < len(cells.rows)
    shares, weight, residual = (to_numpy(values)[is_spot, ..., 0] for values in (fit.parts, fit.weights, fit.residuals))
    of_others = np.delete(shares * (cells.niches[0].columns @ slopes), part, 1).sum(1)
    own = shares[:, part]
    return weight * own**2, (residual / weight.clip(1e-12) - of_others) / own.clip(1e-6)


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
