"""The record that a study of another size would leave, with this one as its pilot."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Self

import numpy as np
import torch
from scipy.special import betaincinv

from spide_scverse._arrays import Array, each_field
from spide_scverse._model import Contrast, Estimates, Fit, Study
from spide_scverse._results.leak_doubt import systematic_correction
from spide_scverse._results.one_bandwidth import BandwidthTest
from spide_scverse._results.posterior import Posterior
from spide_scverse._results.spill import CLEAR_ERRORS
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.least_squares import Weighted
from spide_scverse._stats.moderation import GRID
from spide_scverse._stats.regressions import condition_regression, pooled_regression, unit_design

# The quantile of the share of the condition that unrelated covariates would explain.
BEYOND_CHANCE = 0.95


@dataclass(frozen=True)
class Layout:
    """A contrast between units that are equally precise, with a variance of 1. Every field is (index types,)."""

    variance: Array
    df: Array
    plain_variance: Array  # without the patients' covariates
    plain_df: Array
    n_covariates: Array
    n_means: Array  # the other coefficients that it costs

    @classmethod
    def of(cls, fit: Fit, study: Study, number: int) -> Self:
        contrast = next((one for one in study.contrasts if number and one.name == fit.contrast_names[number]), None)
        studies = study, replace(study, covariates=study.covariates[:, :0])
        found = [[_even(one, contrast, np.flatnonzero(fitted)) for one in studies] for fitted in fit.index.n_cells > 0]
        variance, df, plain_variance, plain_df = np.reshape(found, (-1, 4)).T
        n_means = 1 if contrast is None or (contrast.paired and contrast.is_arm_difference) else 2
        n_covariates = study.covariates.shape[1] * ~np.isclose(df, plain_df)
        return cls(variance, df, plain_variance, plain_df, n_covariates, np.full(len(df), n_means))

    def scaled(self, df: Array, patients: float) -> tuple[Array, Array]:
        """For so many times the patients: the factor on the estimates' variances, and what their `df` become.

        In a pilot, covariates go with the condition largely by chance. Only what is beyond that is taken to last.
        """
        plain, n = (self.plain_df + self.n_means) * patients - self.n_means, self.n_covariates
        by_chance = np.where(n > 0, betaincinv(n.clip(1) / 2, (self.plain_df + 1 - n).clip(1) / 2, BEYOND_CHANCE), 0)
        inflation = self.variance / self.plain_variance
        then = (inflation * (1 - by_chance)).clip(1) * (1 + n / (plain - n - 1).clip(1))
        efficiency = np.minimum(df / self.df.clip(1), (df / self.plain_df.clip(1)).clip(1))
        return then / inflation / patients, efficiency * (plain - n)


def _even(study: Study, contrast: Contrast | None, units: Array) -> tuple[float, float]:
    if contrast is None:
        regression = pooled_regression(study, units)
    else:
        regression = condition_regression(study, contrast, units, np.zeros((len(units), 1)))[0]
    ones = torch.ones((1, len(units), 1, 1), dtype=torch.float64)
    found = across_patients(Weighted(ones, ones[..., 0]), unit_design(regression))
    return found.model_variance.item(), found.df.item()


class Pilot:
    """The tested triplets of one contrast, bandwidth and kind of niche, each with a draw of its true variance."""

    def __init__(self, test: BandwidthTest, study: Study, kind: int, rng: np.random.Generator) -> None:
        self.test, self.kind, fit = test, kind, test.fit
        self.row, self.niche = np.nonzero(test.tested & fit.kinds[kind])
        self.found = found = fit.genes.at(self.row, test.contrast, test.bandwidth, self.niche)
        # Whatever the method, the other triplets say best how large a variance truly is.
        moderated = replace(fit, method="moderated")
        posterior = self._posterior(moderated, replace(found, df=found.df.clip(moderated.rules.min_df)))
        unseen = posterior.variances.sandwich_variance - found.variance
        self.variance = np.maximum(posterior.variances.draw(rng) - unseen, GRID[0] * found.model_variance)
        index = fit.genes.index[self.row]
        self.layout = each_field(Layout.of(fit, study, test.contrast), itemgetter(index))
        between = fit.index.variances[index, test.bandwidth, 1 + self.niche] * self.layout.variance
        self.sampling = (found.model_variance - between).clip(GRID[0] * found.model_variance)

    def planned(self, patients: float, tissue: float, rng: np.random.Generator) -> tuple[Estimates, Array, Posterior]:
        """With so many times the patients, and the tissue of each: null estimates, true variances, and their test."""
        fit, found = self.test.fit, self.found
        of_variance, df = self.layout.scaled(found.df, patients)
        variance, model = (
            (whole + np.minimum(self.sampling, whole) * (1 / tissue - 1)) * of_variance
            for whole in (self.variance, found.model_variance)
        )
        tested_df, shrinkage = df.clip(fit.rules.min_df), model / found.model_variance
        systematic = systematic_correction(found)
        # What the pilot clearly shows stays as it is, for the doubt that it casts on other triplets.
        clear = found.estimate * (
            found.estimate**2 > CLEAR_ERRORS**2 * np.maximum(found.model_variance, found.variance)
        )
        planned = Estimates(
            estimate=clear + (found.estimate - clear) * np.sqrt(shrinkage),
            model_variance=model,
            variance=variance * rng.chisquare(tested_df) / tested_df,
            df=df,
            correction=systematic + (found.correction - systematic) * np.sqrt(shrinkage),
            correction_variance=found.correction_variance * shrinkage,
        )
        return planned, variance, self._posterior(fit, replace(planned, df=tested_df))

    def _posterior(self, fit: Fit, found: Estimates) -> Posterior:
        """As the test would learn it from a record with these estimates."""
        test, arrays = self.test, {name: getattr(fit.genes, name).copy() for name in vars(found)}
        for name, values in vars(found).items():
            arrays[name][self.row, test.contrast, test.bandwidth, self.niche] = values
        fit = replace(fit, genes=replace(fit.genes, **arrays))
        planned = BandwidthTest(fit, test.options, test.contrast, test.bandwidth, test.panel_pvalue)
        planned.tested = test.tested
        return planned.posterior(self.kind)
