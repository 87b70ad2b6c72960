"""The record that a study of another size would leave, with this one as its pilot."""

from dataclasses import replace

import numpy as np
import torch

from spide_scverse._arrays import Array
from spide_scverse._model import Estimates, Fit
from spide_scverse._results.leak_doubt import systematic_correction
from spide_scverse._results.one_bandwidth import BandwidthTest
from spide_scverse._results.posterior import Posterior
from spide_scverse._results.spill import CLEAR_ERRORS
from spide_scverse._stats.moderation import GRID


class Pilot:
    """The tested triplets of one contrast, bandwidth and kind of niche, each with a draw of its true variance."""

    def __init__(self, test: BandwidthTest, kind: int, rng: np.random.Generator) -> None:
        self.test, self.kind, fit = test, kind, test.fit
        self.row, self.niche = np.nonzero(test.tested & fit.kinds[kind])
        self.found = found = fit.genes.at(self.row, test.contrast, test.bandwidth, self.niche)
        # Whatever the method, the other triplets say best how large a variance truly is.
        moderated = replace(fit, method="moderated")
        posterior = self._posterior(moderated, replace(found, df=found.df.clip(moderated.rules.min_df)))
        unseen = posterior.variances.sandwich_variance - found.variance
        self.variance = np.maximum(_draw(posterior, rng) - unseen, GRID[0] * found.model_variance)
        index = fit.genes.index[self.row]
        between = fit.index.variances[index, test.bandwidth, 1 + self.niche] * _per_unit(fit, test.contrast)[index]
        self.sampling = (found.model_variance - between).clip(GRID[0] * found.model_variance)

    def planned(self, patients: float, tissue: float, rng: np.random.Generator) -> tuple[Estimates, Array, Posterior]:
        """With so many times the patients, and the tissue of each: null estimates, true variances, and their test."""
        fit, found, contrast = self.test.fit, self.found, self.test.contrast
        variance, model = (
            (whole + np.minimum(self.sampling, whole) * (1 / tissue - 1)) / patients
            for whole in (self.variance, found.model_variance)
        )
        n_means = 2 if contrast and not fit.contrasts["paired"].iloc[contrast] else 1
        df = (found.df + n_means) * patients - n_means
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


def _per_unit(fit: Fit, contrast: int) -> Array:
    """For each index type, the variance of the contrast between units whose slopes have a variance of 1."""
    fitted = fit.index.n_cells > 0
    if not fit.contrasts["has_arms"].iloc[contrast]:
        return 1 / fitted.sum(1)
    of_arms = (1 / (fitted[:, None] & fit.arms[contrast]).sum(2).clip(1)).sum(1)
    return of_arms * (4 if has_groups(fit) else 1)


def has_groups(fit: Fit) -> bool:
    """Whether the contrasts are differences of differences."""
    return fit.units["group"].nunique() > 1


def _draw(posterior: Posterior, rng: np.random.Generator) -> Array:
    variances = posterior.variances
    steps = [
        (weights.cumsum(1).numpy() < rng.random((len(weights), 1))).sum(1)
        for *_, weights in variances._chunks(torch.float32)
    ]
    return variances.scale * GRID.take(np.concatenate(steps), mode="clip")
