"""What every estimator does, and what it reduces the cells of one bandwidth to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from spide_scverse._cells.block import Block
from spide_scverse._cells.evidence import Evidence, OwnShare
from spide_scverse._cells.solver import Solution
from spide_scverse._fit.context import Context, Shared
from spide_scverse._stats.across import Contrasts, across_patients
from spide_scverse._stats.components import slope_variance
from spide_scverse._stats.least_squares import UnitDesign, Weighted, weigh


@dataclass(frozen=True)
class PatientEvidence(Evidence):
    """Some genes at one bandwidth. The niches are the last columns of the evidence, which is zero for a failed gene."""

    converged: Tensor  # (genes,)
    dispersion: Tensor  # (genes,)
    working_dispersion: Tensor  # (genes,)
    designs: list[UnitDesign]  # the pooled one first
    variance: Tensor  # between units, per column of the evidence

    @cached_property
    def weighted(self) -> Weighted:
        return weigh(self.information, self.weighted_slopes, self.variance, self.correction)


@dataclass(frozen=True)
class Estimator(ABC):
    """A method's arithmetic, for one index type."""

    context: Context
    shared: Shared
    # Otherwise the cells have an intercept per stratum, and their slopes are held near zero.
    fits_each_unit: ClassVar[bool] = True

    @abstractmethod
    def evidence(
        self, bandwidth: int, blocks: list[Block], solutions: list[Solution], own: OwnShare
    ) -> PatientEvidence:
        """From the genes, in one block or several, and their fit with the same slopes in all patients."""

    def test(self, evidence: PatientEvidence, design: UnitDesign) -> Contrasts:
        return across_patients(evidence.weighted, design)

    def _between_patients(
        self, bandwidth: int, evidence: Evidence, converged: Tensor, dispersion: Tensor, working_dispersion: Tensor
    ) -> PatientEvidence:
        """With the variance of slopes between units, which the pilot sets if it is not known yet."""
        converged, designs = drop_failures(evidence, converged), self.context.unit_designs(bandwidth)
        if self.shared.variances is None:
            pilot = self.context.tensor(self.shared.pilot)
            variance = slope_variance(evidence.information, evidence.weighted_slopes, designs[0], pilot)
        else:
            variance = self.context.tensor(self.shared.variances[bandwidth, 1:])
        return PatientEvidence(
            **vars(evidence),
            converged=converged,
            dispersion=dispersion,
            working_dispersion=working_dispersion,
            designs=designs,
            variance=variance,
        )


def drop_failures(evidence: Evidence, converged: Tensor) -> Tensor:
    """Set the evidence of the genes that failed to zero, and say which did not."""
    converged = converged & (evidence.weighted_slopes.sum((1, 2)) + evidence.tile_variance).isfinite()
    failed = (~converged).nonzero()[:, 0]
    for values in vars(evidence).values():
        values[failed] = 0
    return converged
