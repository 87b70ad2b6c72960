"""Test the calls again as `tl.test` does, with other estimates in place of theirs."""

from dataclasses import dataclass, fields, replace
from operator import itemgetter
from typing import Self

import numpy as np
import pandas as pd

from spide_scverse._analyses.sensitivity.called import Calls, Needed, drawn_in_each_type
from spide_scverse._arrays import Array, each_field, group_codes, members
from spide_scverse._fit.plan import PILOT_GENES
from spide_scverse._model import Estimates, Fit, Options, Status
from spide_scverse._results.columns import ALPHA
from spide_scverse._results.one_bandwidth import BandwidthTest
from spide_scverse._results.posterior import Posterior

COLUMNS = ["estimate", "se", "ci_low", "ci_high", "estimate_per_sd", "pvalue"]


@dataclass(frozen=True)
class Retest:
    """A few genes could not say how variances and the errors of the correction are spread, so the fit's pilots do."""

    record: Fit  # of the pilots and the rows that are needed
    options: Options
    calls: Calls  # in that record
    needed: Array  # the positions of those rows in it

    @classmethod
    def of(cls, fit: Fit, options: Options, calls: Calls, needed: Needed) -> Self:
        pilots = drawn_in_each_type(fit, fit.genes.background, PILOT_GENES)
        rows = np.union1d(pilots, needed.rows)
        calls = replace(calls, row=rows.searchsorted(calls.row))
        return cls(only_rows(fit, rows, np.isin(rows, pilots)), options, calls, rows.searchsorted(needed.rows))

    def under(self, other: Fit, rows: Array) -> pd.DataFrame:
        """A row per call. `rows` says where each of the needed rows is in the other record, or is -1."""
        old, calls, (into, taken) = self.record, self.calls, (self.needed[rows >= 0], rows[rows >= 0])
        estimates = {field.name: getattr(old.genes, field.name).copy() for field in fields(Estimates)}
        is_known = np.isfinite(other.genes.estimate[taken])
        for name, values in estimates.items():
            values[into] = np.where(is_known, getattr(other.genes, name)[taken], values[into])
        sd = old.index.niche_sd.copy()
        sd[old.genes.index[into]] = other.index.niche_sd[other.genes.index[taken]]
        new = replace(
            old, genes=replace(old.genes, **estimates), index=replace(old.index, niche_sd=sd), contrasts=other.contrasts
        )
        row, is_tested = rows[self.needed.searchsorted(calls.row)], np.zeros(len(calls.row), bool)
        for own in members(group_codes(calls.contrast, calls.bandwidth)):
            status = other.status(calls.contrast[own[0]], calls.bandwidth[own[0]])
            is_tested[own] = (row[own] >= 0) & (status[row[own], calls.niche[own]] == Status.TESTED)
        return tested(new, self.options, calls).where(pd.Series(is_tested), axis=0)


def tested(fit: Fit, options: Options, calls: Calls) -> pd.DataFrame:
    """A row per call, with NaN for those that this record cannot test. The other triplets get no p-values."""
    found, no_pvalues = np.full((len(calls.row), len(COLUMNS)), np.nan), np.zeros((1, 1))
    kinds = np.argmax(fit.kinds, 0)[calls.niche]
    for own in members(group_codes(calls.contrast, calls.bandwidth, kinds)):
        contrast, bandwidth, kind = calls.contrast[own[0]], calls.bandwidth[own[0]], kinds[own[0]]
        test = BandwidthTest(fit, options, contrast, bandwidth, no_pvalues)
        if not len(own := own[test.tested[calls.row[own], calls.niche[own]]]):
            continue
        row, niche, of_all = calls.row[own], calls.niche[own], test.posterior(kind)
        at = np.cumsum(test.tested & fit.kinds[kind]).reshape(test.tested.shape)[row, niche] - 1
        posterior = Posterior(of_all.variances[at], of_all.estimate[at], of_all.tested[at])
        error, half_width = posterior.errors(slice(None), np.full(len(own), ALPHA))
        estimate, scale = posterior.estimate, fit.contrasts["scale"].iloc[contrast]
        per_sd = np.array([estimate, error, estimate - half_width, estimate + half_width]) / scale
        sd = fit.index.niche_sd[fit.genes.index[row], bandwidth, niche]
        found[own] = np.column_stack([*per_sd / sd, per_sd[0], posterior.pvalue()])
    return pd.DataFrame(found, columns=COLUMNS)


def only_rows(fit: Fit, rows: Array, background: Array) -> Fit:
    """A copy of the record with some ascending rows, of which those in a mask stand for the panel."""
    genes = each_field(fit.genes, itemgetter(rows))
    types, index = np.unique(genes.index, return_inverse=True)
    # A type that is reported stays so, whichever of its rows are kept.
    genes = replace(genes, index=index, background=background, reported=fit.index_reported[genes.index])
    return replace(fit, genes=genes, index=each_field(fit.index, itemgetter(types)), celltype=fit.celltype.at(rows))
