"""Each unit's log expression in an index type: its own counts, summed, at a common depth."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from scipy.stats import poisson

from spide_scverse._arrays import Array
from spide_scverse._cells.evidence import MIN_OWN_SHARE
from spide_scverse._fit.context import Context, Genes
from spide_scverse._stats.components import slope_variance
from spide_scverse._stats.least_squares import Weighted, weigh
from spide_scverse._stats.regressions import pooled_regression, unit_design

# Half a count keeps the logarithm finite, with the least bias.
PSEUDO_COUNT = 0.5
# Where more than this leaked in, undoing the dilution would mostly magnify the errors of the rates.
MIN_OWN_SHARE_UNDILUTED = 0.5


@dataclass(frozen=True)
class Totals:
    """Some genes' counts, summed within units."""

    genes: Array  # (genes,): positions in the panel
    measured: Array  # (genes, units)
    counts: Array  # (genes, units)
    leaked: Array  # (genes, units)

    @classmethod
    def of(cls, _: Context, genes: Genes) -> Self:
        return cls(genes.positions, genes.measured.T, genes.totals.T, genes.leaked_totals.T)

    @property
    def leaked_share(self) -> Array:
        return (self.leaked.sum(1) / self.counts.sum(1).clip(1e-9)).clip(0, 1)


def pseudobulk(context: Context, totals: Totals, pilot: Array) -> tuple[Weighted, float]:
    """As evidence with one column; and its variance between units, which the `pilot` genes set."""
    cells = context.cells
    if context.is_normalised:
        n_cells = np.bincount(cells.unit)
        value, precision, correction = totals.counts / n_cells, n_cells * totals.measured, 0 * totals.counts
    else:
        sums = totals.counts, np.bincount(cells.unit, cells.depth), totals.leaked
        counts, depth, leaked = (values * totals.measured for values in sums)
        value, precision = _log_expression(counts, depth, leaked)
        own = (1 - totals.leaked_share).clip(MIN_OWN_SHARE)[:, None]
        correction = _log_expression(counts, depth, 0 * leaked)[0] / own - value
    information = torch.tensor(precision, dtype=torch.float64)[..., None, None]
    weighted, weighted_correction = (information[..., 0] * torch.tensor(v)[..., None] for v in (value, correction))
    design = unit_design(pooled_regression(context.study, cells.units))
    chosen = np.isin(totals.genes, pilot).nonzero()[0]
    variance = slope_variance(information, weighted, design, torch.tensor(chosen))
    return weigh(information, weighted, variance, weighted_correction), variance.item()


def _log_expression(counts: Array, depth: Array, leaked: Array) -> tuple[Array, Array]:
    """Log counts over what the gene's mean would give, which does not bias units with few cells; and its precision."""
    own_total = np.maximum((counts - leaked).sum(1), counts.sum(1) / 4 + 1e-3)
    own = (depth * (own_total / depth.sum(1).clip(1e-9))[:, None]).clip(1e-30)
    expected = own + leaked.clip(0)
    value = np.log((counts + PSEUDO_COUNT) / (expected + PSEUDO_COUNT)) - np.interp(expected, *_bias_of_log())
    return value / np.maximum(own / expected, MIN_OWN_SHARE_UNDILUTED), own**2 / expected


@cache
def _bias_of_log() -> tuple[Array, Array]:
    """Poisson means, and how far the mean log count lies from the log of each."""
    means, counts = np.geomspace(1e-3, 200, 100)[:, None], np.arange(400)
    logs = np.log((counts + PSEUDO_COUNT) / (means + PSEUDO_COUNT))
    return means[:, 0], (poisson.pmf(counts, means) * logs).sum(1)
