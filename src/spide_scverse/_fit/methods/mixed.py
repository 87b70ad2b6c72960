"""spiDE's mixed model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from spide_scverse._arrays import join
from spide_scverse._cells.block import Block
from spide_scverse._cells.evidence import OwnShare
from spide_scverse._cells.solver import Solution
from spide_scverse._cells.units import UnitFit, refit_units
from spide_scverse._fit.methods.estimator import Estimator, GeneFit, PatientEvidence
from spide_scverse._stats.across import Contrasts
from spide_scverse._stats.components import predict_units, satterthwaite_df, scoring_step
from spide_scverse._stats.least_squares import UnitDesign
from spide_scverse._stats.regressions import mixed_regressions, unit_design

# The variance components settle in a handful of rounds, to this share of their size.
MAX_ROUNDS = 30
SETTLED = 1e-3


class Mixed(Estimator):
    """Penalised quasi-likelihood. The evidence is on the intercept, depth, any covariates, then the niches."""

    def evidence(
        self, bandwidth: int, blocks: list[Block], solutions: list[Solution], own: OwnShare
    ) -> PatientEvidence:
        context, designs, known = self.context, self._designs(bandwidth), self.shared.variances
        fits = [UnitFit.from_shared(block, one.coefficients) for block, one in zip(blocks, solutions, strict=True)]
        if known is None:
            usable = torch.cat([solution.converged for solution in solutions])
            fits, variance = self._learn_components(blocks, fits, usable, designs[0])
        else:
            variance = context.tensor(np.insert(known[bandwidth], 1, np.zeros(context.cells.n_untested)))
            fits = self._refit(blocks, fits, variance, designs[0])
        fit = join(fits, torch.cat)
        of_genes = GeneFit(fit.converged, fit.dispersion, fit.working_dispersion)
        return self.between_patients(bandwidth, fit.evidence(own), of_genes, variance)

    def test(self, evidence: PatientEvidence, design: UnitDesign) -> Contrasts:
        """Wald tests of the intercept and then the niches, with the model's own variances.

        A random intercept has the sandwich instead: genes share its variance in the model, but not in tissue.
        """
        settings, cells, found = self.context.settings, self.context.cells, super().test(evidence, design)
        residual_df = max(len(cells.rows) - design.n_coefficients, 1)
        if settings.df_method == "satterthwaite":
            df = satterthwaite_df(evidence.weighted, design, evidence.variance, residual_df)
        elif settings.random == "slope" or (settings.random == "intercept" and self.context.study.contrasts):
            df = torch.full_like(found.df, len(cells.units) - int(torch.linalg.matrix_rank(design.dense[:, -1])))
        else:
            df = torch.full_like(found.df, residual_df)
        variance = found.model_variance.clone()
        if settings.random != "none":
            variance[:, 0] = found.variance[:, 0]
            df[:, 0] = found.df[:, 0] if settings.df_method == "satterthwaite" else df[:, 0]
        return replace(found, variance=variance, df=df)

    def _designs(self, bandwidth: int) -> list[UnitDesign]:
        """One model, written once for each test: the intercept and the slopes follow the design; depth does not."""
        context, cells, n_niches = self.context, self.context.cells, self.context.cells.n_niches
        mean, n_nuisance = (
            np.pad(cells.nuisance_mean - cells.nuisance_mean.mean(0), ((0, 0), (0, cells.n_fixed))),
            cells.n_untested,
        )
        common = np.zeros((len(mean), 1 + n_nuisance + n_niches, n_nuisance))
        common[:, 0], common[:, 1 : 1 + n_nuisance] = mean, np.eye(n_nuisance)
        designs = []
        for regression in mixed_regressions(context.study, cells.units):
            design = unit_design(regression, 1 + n_niches, context.device)
            terms = design.matrix()
            rows = torch.cat([terms[:, :1], pad(terms[:, 1:], (0, 0, n_nuisance, 0))], 1)
            matrix = torch.cat([torch.as_tensor(common, device=context.device), rows], 2)
            is_slope = np.pad(np.arange(design.n_coefficients) % (1 + n_niches), (n_nuisance, 0)).clip(0, 1.0)
            ridge = torch.as_tensor(context.settings.ridge * is_slope, device=context.device)
            designs.append(replace(design.with_matrix(matrix), tested=design.tested + n_nuisance, ridge=ridge))
        return designs

    def _refit(self, blocks: list[Block], fits: list[UnitFit], variance: Tensor, design: UnitDesign) -> list[UnitFit]:
        def target(fit: UnitFit, _: Tensor) -> Tensor:
            return predict_units(fit.information, fit.weighted_slopes, design, variance)

        settings = self.context.settings
        return [refit_units(*pair, target, settings.max_iter, settings.tol) for pair in zip(blocks, fits, strict=True)]

    def _learn_components(
        self, blocks: list[Block], fits: list[UnitFit], usable: Tensor, design: UnitDesign
    ) -> tuple[list[UnitFit], Tensor]:
        """Alternate between the pilot's variance components and the fits."""
        cells, random = self.context.cells, self.context.settings.random
        free = [random != "none", *[False] * cells.n_untested, *[random == "slope"] * cells.n_niches]
        is_free, pilot = self.context.tensor(free), self.context.tensor(self.shared.pilot)
        variance = 1e-2 * is_free.double()
        for number in range(MAX_ROUNDS):
            fit, at_start, sound = join(fits, torch.cat), variance, pilot[usable[pilot]]
            for _ in range(MAX_ROUNDS):
                before = variance
                variance = scoring_step(fit.information, fit.weighted_slopes, design, sound, variance, is_free)
                if _settled(before, variance):
                    break
            fits = self._refit(blocks, fits, variance, design)
            usable = torch.cat([fit.converged for fit in fits])
            if number and _settled(at_start, variance):
                break
        return fits, variance


def _settled(before: Tensor, after: Tensor) -> bool:
    return bool(((after - before).abs() <= SETTLED * (after + 1e-3)).all())
