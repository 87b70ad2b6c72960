"""What every estimator reduces the cells of one bandwidth to."""

from dataclasses import dataclass

from torch import Tensor

from spide_scverse._cells.evidence import Evidence
from spide_scverse._stats.across import UnitDesign, Weighted, weigh
from spide_scverse._stats.components import slope_variance


@dataclass(frozen=True)
class CellFit:
    """Some genes at one bandwidth. The niches are the last columns of the evidence, which is zero for a failed gene."""

    evidence: Evidence
    converged: Tensor  # (genes,)
    dispersion: Tensor  # (genes,)
    working_dispersion: Tensor  # (genes,)
    designs: list[UnitDesign]  # the pooled one first
    variance: Tensor  # between units, per column of the evidence

    def weighted(self) -> Weighted:
        return weigh(self.evidence.information, self.evidence.weighted_slopes, self.variance)


def shared_variance(evidence: Evidence, design: UnitDesign, known: Tensor | None) -> Tensor:
    return slope_variance(evidence.information, evidence.weighted_slopes, design) if known is None else known[1:]


def drop_failures(evidence: Evidence, converged: Tensor) -> Tensor:
    converged = converged & (evidence.weighted_slopes.sum((1, 2)) + evidence.tile_variance).isfinite()
    failed = (~converged).nonzero()[:, 0]
    for values in (evidence.information, evidence.weighted_slopes, evidence.tile_variance):
        values[failed] = 0
    return converged
