"""What every estimator reduces the cells of one bandwidth to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spide_scverse._cells.evidence import Evidence
from spide_scverse._fit.context import Shared
from spide_scverse._stats.components import slope_variance
from spide_scverse._stats.least_squares import UnitDesign, Weighted, weigh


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


def shared_variance(evidence: Evidence, design: UnitDesign, shared: Shared, bandwidth: int) -> Tensor:
    device = evidence.information.device
    if shared.variances is not None:
        return torch.tensor(shared.variances[bandwidth, 1:], device=device)
    pilot = torch.tensor(shared.pilot, device=device)
    return slope_variance(evidence.information, evidence.weighted_slopes, design, pilot)


def drop_failures(evidence: Evidence, converged: Tensor) -> Tensor:
    converged = converged & (evidence.weighted_slopes.sum((1, 2)) + evidence.tile_variance).isfinite()
    failed = (~converged).nonzero()[:, 0]
    for values in (evidence.information, evidence.weighted_slopes, evidence.tile_variance):
        values[failed] = 0
    return converged
