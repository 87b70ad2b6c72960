"""The share of effects that a study of another size would call.

Effects are planted in the record that such a study would leave, and tested as `tl.test` would test them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from spide_scverse._arrays import Array
from spide_scverse._model import Fit, Study
from spide_scverse._results.leak_doubt import doubted
from spide_scverse._results.planned import Pilot
from spide_scverse._results.testing import ContrastTest
from spide_scverse._stats.combining import MIN_PVALUE, cauchy, signed_statistic
from spide_scverse._stats.fdr_weights import SHARE, fdr_weights

# They leave the power with an error of at most 0.005.
DRAWS = 10_000
# In SD. Nine cells in ten may all but lack a rare niche, and any fold change among those would be a vast slope.
MIN_RANGE = 1


@dataclass(frozen=True)
class Effects:
    """What is supposed of the true effects, and how they are called."""

    log2fc: Array
    among: Array  # (rows, niches): the triplets that they could be in
    prevalence: float
    one_sided: float
    fdr: float


def power_of(
    fit: Fit,
    study: Study,
    tests: list[ContrastTest],
    contrast: int,
    bandwidth: int,
    effects: Effects,
    sizes: Sequence[tuple[float, float]],
    seed: int,
) -> Array:
    """The power (sizes, effects). A size is so many times the pilot's patients, and the tissue of each."""
    tested = np.isfinite(tests[contrast].bandwidths[bandwidth].pvalue) & effects.among
    counts = {kind: n for kind, niches in enumerate(fit.kinds) if (n := tested[:, niches].sum())}
    if not counts:
        raise ValueError(
            "The pilot tested no such triplet, so it says nothing of their variances. `get.summary` says why."
        )
    families = [_Family(study, tests, contrast, bandwidth, kind, effects, seed) for kind in counts]
    found = [[family.power(*size) for size in sizes] for family in families]
    return np.average(found, 0, list(counts.values()))


class _Family:
    """The triplets that share a false discovery rate. Every size of study and of effect gets the same draws."""

    def __init__(
        self,
        study: Study,
        tests: list[ContrastTest],
        contrast: int,
        bandwidth: int,
        kind: int,
        effects: Effects,
        seed: int,
    ) -> None:
        rng, test = np.random.default_rng(seed), tests[contrast].bandwidths[bandwidth]
        self.pilot = pilot = Pilot(test, study, kind, rng)
        self.fit, self.effects, self.seed, fit = test.fit, effects, seed, test.fit
        is_reported = np.isfinite(test.pvalue[pilot.row, pilot.niche])
        self.n_tests = int(is_reported.sum())
        self.drawn = np.resize(
            rng.permutation(np.flatnonzero(is_reported & effects.among[pilot.row, pilot.niche])), DRAWS
        )
        row, niche = pilot.row[self.drawn], pilot.niche[self.drawn]
        extent = fit.index.niche_range[fit.genes.index[row], bandwidth, niche]
        per_sd = np.log(2) * fit.contrasts["scale"].iloc[contrast] / extent.clip(MIN_RANGE)
        self.per_log2fc, self.noise = per_sd * rng.choice([-1, 1], DRAWS), rng.standard_normal((2, DRAWS))

        every = tests[contrast].bandwidths if fit.has_bandwidth[niche].all() else [test]
        statistics = np.stack([signed_statistic(one.pvalue, one.estimate)[row, niche] for one in every], 1)
        own = signed_statistic(test.pvalue, test.estimate)[row, niche, None]
        # Given the statistic at the effect's own bandwidth, those at the others are as they are under the null.
        products = np.nan_to_num(statistics * own) * (abs(own) < 3)
        self.carried = products.sum(0) / (np.isfinite(statistics) * own**2 * (abs(own) < 3)).sum(0).clip(1e-9)
        self.beside = statistics - self.carried * own

        others = tests[:1] if contrast else tests[1:]
        self.is_weighted = bool(others) and test.options.weighted and test.options.procedure == "bh"
        if self.is_weighted:
            pvalues = others[0].triplets.pvalue[pilot.row, pilot.niche][is_reported]
            self.other = signed_statistic(np.resize(rng.permutation(pvalues), DRAWS), np.ones(DRAWS))
            variances = fit.genes.model_variance[row, :, bandwidth, niche]
            # In a difference of differences, the effect is in half of the other arm's units.
            share = fit.arms[contrast, 1].mean() / min(fit.units["group"].nunique(), 2)
            in_pooled = share * (rng.random(DRAWS) < effects.one_sided)
            self.in_other = np.nan_to_num(in_pooled * np.sqrt(variances[:, contrast] / variances[:, 0]))

    def power(self, patients: float, tissue: float) -> list[float]:
        null, variance, posterior = self.pilot.planned(patients, tissue, np.random.default_rng([self.seed, 1]))
        null, error, variances = null.at(self.drawn), np.sqrt(variance[self.drawn]), posterior.variances[self.drawn]
        found = []
        for log2fc in self.effects.log2fc:
            estimate = log2fc * self.per_log2fc + error * self.noise[0]
            pvalue = variances.pvalue(doubted(replace(null, estimate=estimate), np.zeros(DRAWS, bool))[0])
            statistics = self.beside + self.carried * signed_statistic(pvalue, estimate)[:, None]
            pvalue = cauchy((2 * ndtr(-abs(statistics))).clip(MIN_PVALUE))
            weight = self._weights(log2fc * self.per_log2fc / error)
            found.append(self._called(np.where(null.df >= self.fit.rules.min_df, pvalue / weight, np.inf)))
        return found

    def _weights(self, shift: Array) -> Array | float:
        """Of the effects, among triplets whose other test is as in the pilot."""
        if not self.is_weighted:
            return 1.0
        other = np.append(shift * self.in_other + self.noise[1], self.other)
        promise, of_others = np.split(fdr_weights(np.zeros_like(other), other) - (1 - SHARE), 2)
        prevalence = self.effects.prevalence
        return 1 - SHARE + SHARE * promise / (prevalence * promise.mean() + (1 - prevalence) * of_others.mean())

    def _called(self, pvalues: Array) -> float:
        """The share below Benjamini and Hochberg's threshold, which rises with the share of the others that are."""
        fdr, n_effects = self.effects.fdr, max(self.effects.prevalence * self.n_tests, 1)
        share = np.arange(1, DRAWS + 1) / DRAWS
        threshold = fdr * (1 + (n_effects - 1) * share) / (self.n_tests - fdr * (self.n_tests - n_effects))
        return float(share[np.sort(pvalues) <= threshold].max(initial=0))
