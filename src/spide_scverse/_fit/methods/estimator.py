"""What every estimator does, and what it reduces the cells of one bandwidth to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from torch import Tensor

from spide_scverse._cells.block import Block
from spide_scverse._cells.evidence import Evidence, OwnShare
from spide_scverse._cells.solver import Solution
from spide_scverse._fit.context import Context, Shared
from spide_scverse._stats.across import Contrasts, across_patients
from spide_scverse._stats.components import slope_variance
from spide_scverse._stats.least_squares import UnitDesign, Weighted, weigh


class GeneFit(NamedTuple):
    """Each is (genes,)."""

    converged: Tensor
    dispersion: Tensor
    working_dispersion: Tensor


@dataclass(frozen=True)
class PatientEvidence(Evidence):
    """Some genes at one bandwidth. The niches are the last columns of the evidence, which is zero for a failed gene."""

    fit: GeneFit
    designs: list[UnitDesign]  # the pooled one first
    variance: Tensor  # between units, per column of the evidence
    levels: Tensor | None = None  # of spots (genes, 2, units, parts): each log level's precision, and that times it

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

    def _designs(self, bandwidth: int) -> list[UnitDesign]:
        return self.context.unit_designs(bandwidth)

    def between_patients(
        self, bandwidth: int, evidence: Evidence, fit: GeneFit, variance: Tensor | None = None
    ) -> PatientEvidence:
        """Unless it is given or known, the pilot sets the variance of slopes between units."""
        converged = fit.converged & (evidence.weighted_slopes.sum((1, 2)) + evidence.tile_variance).isfinite()
        failed, designs = (~converged).nonzero()[:, 0], self._designs(bandwidth)
        for values in vars(evidence).values():
            values[failed] = 0
        n_parts = self.context.n_parts
        if variance is None and self.shared.variances is None:
            pilot = self.context.tensor(self.shared.pilot)
            variance = slope_variance(evidence.information, evidence.weighted_slopes, designs[0], pilot, n_parts)
        elif variance is None and self.shared.variances is not None:
            variance = self.context.tensor(self.shared.variances[bandwidth, 1:].repeat(n_parts))
        assert variance is not None
        return PatientEvidence(
            **vars(evidence), fit=fit._replace(converged=converged), designs=designs, variance=variance
        )
