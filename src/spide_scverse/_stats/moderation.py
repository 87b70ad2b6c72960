"""Empirical partially Bayes p-values (Ignatiadis and Sen, arXiv:2303.02887).

A sandwich variance from a dozen patients is too noisy for a t-test. The p-value instead averages over what the true
variance could be, given that estimate and the distribution of variances over all triplets.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from spide_scverse._arrays import Array, chunks, group_codes
from spide_scverse._stats.combining import MIN_PVALUE, student_errors, student_pvalue

# True variances over predicted ones, in steps of a fifth. FAR_TAIL keeps two triplets' worth on the large ones.
GRID = np.geomspace(0.1, 300, 48)
FAR_TAIL = 2 * (GRID >= 0.8) / GRID / ((GRID >= 0.8) / GRID).sum()
# Enough to learn a prior's tail from.
TRIPLETS_PER_STRATUM = 1500
MAX_STRATA = 4
EM_STEPS = 40
# Below the first number of triplets the test is a t-test; it fades into the moderated test up to the second.
FADE_TRIPLETS = (30, 400)
ROWS_PER_CHUNK = 4096
# Smaller p-values are computed again in float64. The least weights keep products clear of slow, denormal numbers.
FLOAT32_TAIL = 1e-4
LOG2_LEAST = {torch.float32: -55, torch.float64: -500}
# Newton's method leaves an interval's width within about the square of its last step.
LAST_STEP = 0.01


@dataclass(frozen=True)
class Triplets:
    """The tested triplets of one contrast and bandwidth. Every field is (triplets,)."""

    model_variance: Array
    sandwich_variance: Array
    df: Array
    gene: Array
    index_type: Array
    niche_type: Array
    mean_count: Array
    tile_variance: Array
    tail_df: Array  # of the t distribution with the kurtosis that the cells give the estimate
    background: Array  # whether the triplet stands for the panel at large, and so may shape the prior


@dataclass(frozen=True)
class VariancePosterior:
    """What each triplet's true variance could be: `scale` times a value on GRID."""

    scale: Array  # (triplets,)
    sandwich_variance: Array  # (triplets,)
    df: Array  # (triplets,)
    tail_df: Array  # (triplets,)
    stratum: Array  # (triplets,), fractional: the prior is interpolated between strata
    priors: Array  # (strata, grid)
    trust: float  # the weight of the mixture against the t-test

    @classmethod
    def learn(cls, triplets: Triplets, moderated: bool = True) -> Self:
        """Without moderation, this is a t-test on the sandwich variance."""
        learned = triplets.background
        trust = float(np.interp(learned.sum() * moderated, FADE_TRIPLETS, (0, 1)))
        scale, stratum, priors = triplets.model_variance, np.zeros(len(learned)), np.ones((1, len(GRID)))
        if trust:
            scale = _predicted_variance(triplets)
            n_strata = int(np.clip(learned.sum() // TRIPLETS_PER_STRATUM, 1, MAX_STRATA))
            size = np.log(triplets.model_variance)
            knots = np.quantile(size[learned], (np.arange(n_strata) + 0.5) / n_strata)
            stratum = np.interp(size, knots, np.arange(n_strata))
            ratio = (triplets.sandwich_variance / scale)[learned]
            priors = _priors(ratio, triplets.df[learned], _share_in_strata(stratum[learned], n_strata))
        return cls(scale, triplets.sandwich_variance, triplets.df, triplets.tail_df, stratum, priors, trust)

    def __getitem__(self, rows: Array | slice) -> Self:
        per_triplet = "scale", "sandwich_variance", "df", "tail_df", "stratum"
        return replace(self, **{name: getattr(self, name)[rows] for name in per_triplet})

    def pvalue(self, estimate: Array) -> Array:
        """Each estimate is first drawn in from its t tail to the normal one."""
        if not self.trust:
            return student_pvalue(estimate, self.sandwich_variance, self.df)
        out = self._pvalue(estimate, torch.float32)
        far = np.flatnonzero(out < FLOAT32_TAIL)
        out[far] = self[far]._pvalue(estimate[far], torch.float64)
        return np.where(estimate == 0, 1, out.clip(MIN_PVALUE, 1))

    def errors(self, alpha: Array) -> tuple[Array, Array]:
        """Standard errors, and the half-widths of intervals: the estimates whose p-values would be `alpha`."""
        if not self.trust:
            return student_errors(self.sandwich_variance, self.df, alpha)
        error, half_width = np.empty(len(alpha)), np.empty(len(alpha))
        for rows, part, weights in self._chunks(torch.float32):
            error[rows], log_alpha = np.sqrt(part._variance(weights)), np.log(alpha[rows])
            width, moving, unsolved = part._first_width(weights, alpha[rows]), np.arange(len(weights)), part
            for _ in range(30):
                log_tail, slope = unsolved._log_tail(weights, width[moving], with_slope=True)
                step = ((log_tail - log_alpha[moving]) / (slope * width[moving] + 1e-9)).clip(-0.5, 0.5)
                width[moving] *= np.exp(step)
                if not (unsettled := np.abs(step) > LAST_STEP).any():
                    break
                moving, weights, unsolved = moving[unsettled], weights[unsettled], unsolved[unsettled]
            spread = part.tail_df * error[rows] ** 2
            half_width[rows] = np.sqrt(spread * np.expm1(np.minimum(width**2 / spread, 100)))
        return error, half_width

    def draw(self, rng: np.random.Generator) -> Array:
        """A true variance for each triplet."""
        chances = (weights.cumsum(1).numpy() for *_, weights in self._chunks(torch.float32))
        steps = np.concatenate([(below < rng.random((len(below), 1))).sum(1) for below in chances])
        return self.scale * GRID.take(steps, mode="clip")

    def _pvalue(self, estimate: Array, dtype: torch.dtype) -> Array:
        out = np.empty(len(estimate))
        for rows, part, weights in self._chunks(dtype):
            spread = part.tail_df * part._variance(weights)
            out[rows] = part._log_tail(weights, np.sqrt(spread * np.log1p(estimate[rows] ** 2 / spread)))[0]
        return np.exp(out)

    def _chunks(self, dtype: torch.dtype) -> Iterator[tuple[slice, Self, Tensor]]:
        least = 2.0 ** LOG2_LEAST[dtype]
        priors = torch.from_numpy(self.priors).to(dtype).clamp_min(least)
        for rows in chunks(len(self.df), ROWS_PER_CHUNK):
            part = self[rows]
            weights = _likelihood(part.sandwich_variance / part.scale, part.df, dtype)
            weights *= torch.from_numpy(_share_in_strata(part.stratum, len(priors))).to(dtype).T @ priors
            yield rows, part, weights.div_(weights.sum(1, keepdim=True)).clamp_min_(least)

    def _variance(self, weights: Tensor) -> Array:
        mean = (weights @ weights.new_tensor(GRID)).numpy()
        return self.trust * self.scale * mean + (1 - self.trust) * self.sandwich_variance

    def _first_width(self, weights: Tensor, alpha: Array) -> Array:
        """That of the t distribution whose variance has the same mean and mean inverse. One step then mostly does."""
        mean, inverse = (weights @ weights.new_tensor(np.column_stack([GRID, 1 / GRID]))).double().numpy().T
        variance = self.trust * self.scale / inverse + (1 - self.trust) * self.sandwich_variance
        return student_errors(variance, 2 / (1 - 1 / (mean * inverse)).clip(1e-6), alpha)[1]

    def _log_tail(self, weights: Tensor, size: Array, with_slope: bool = False) -> tuple[Array, Array]:
        """The log null probability of an estimate beyond ±size and, if asked for, how fast it falls with the size."""
        per_root, scaled = (
            torch.from_numpy(v).to(weights.dtype) for v in (1 / np.sqrt(2 * GRID), size / np.sqrt(self.scale))
        )
        z = torch.outer(scaled, per_root).clamp_max_(26 if weights.dtype == torch.float64 else 6)
        tail, slope = z.erfc().mul_(weights).sum(1).double().numpy(), np.zeros(len(size))
        log_tail = self.trust * np.log(tail)
        if with_slope:
            bells = z.square_().mul_(-1 / math.log(2)).exp2_().mul_(weights) @ per_root
            slope = self.trust * bells.numpy() * 2 / np.sqrt(np.pi * self.scale) / tail
        if self.trust < 1:
            student, error = stats.t(self.df), np.sqrt(self.sandwich_variance)
            tail = np.maximum(2 * student.sf(size / error), MIN_PVALUE)
            log_tail += (1 - self.trust) * np.log(tail)
            slope += (1 - self.trust) * 2 * student.pdf(size / error) / error / tail
        return log_tail, slope


def _predicted_variance(triplets: Triplets) -> Array:
    """Scale the model variance by what other triplets say of log(sandwich / model)."""
    learned, half_df = triplets.background, triplets.df / 2
    ratio = triplets.sandwich_variance / triplets.model_variance
    excess = (np.log(ratio + 1e-3) - special.digamma(half_df) + np.log(half_df)).clip(-3, 2.5)
    average = excess[learned].mean()
    gene_in_type = triplets.gene * (triplets.index_type.max() + 1) + triplets.index_type
    pair = triplets.index_type * (triplets.niche_type.max() + 1) + triplets.niche_type

    def totals(group: Array, values: Array | None = None) -> Array:
        return np.bincount(group, values).take(group)

    in_other_types = (totals(triplets.gene, own) - totals(gene_in_type, own) for own in (excess - average, None))
    others = in_other_types, (totals(pair, own) - own for own in ((excess - average) * learned, 1.0 * learned))
    size = np.log(triplets.model_variance)
    size -= size[learned].mean()
    of_others = (total / (n + 1) for total, n in others)
    of_gene = np.log(triplets.mean_count, dtype=float), np.sqrt(triplets.tile_variance, dtype=float)
    features = [np.ones(len(excess)), *of_others, size, size**2, *of_gene]
    *known, target = (values if learned.all() else values[learned] for values in (*features, excess))
    gram, moments = np.array([[a @ b for a in known] for b in known]), np.array([own @ target for own in known])
    used = np.ones(len(known), bool)
    # A mean that leaves the triplet out falls as the triplet rises, so a negative coefficient would read its own noise.
    for _ in range(len(others) + 1):
        coefficients = np.linalg.lstsq(gram * np.outer(used, used), moments * used, rcond=1e-12)[0]
        used[1 : 1 + len(others)] &= coefficients[1 : 1 + len(others)] > 0
    within_known = (values.clip(own.min(), own.max()) for values, own in zip(features, known, strict=True))
    return triplets.model_variance * np.exp(sum(map(np.multiply, coefficients, within_known, strict=True)))


def _share_in_strata(stratum: Array, n_strata: int) -> Array:
    """(strata, triplets)"""
    return (1 - np.abs(stratum - np.arange(n_strata)[:, None])).clip(0)


def _likelihood(ratio: Array, df: Array, dtype: torch.dtype = torch.float64) -> Tensor:
    """The scaled chi-squared likelihood of each value on the grid (rows, grid), up to a factor per row."""
    best = ratio.clip(GRID[0], GRID[-1])
    of_rows = torch.from_numpy(np.stack([df, df * ratio, -df * (np.log(best) + ratio / best)])).to(dtype)
    of_grid = of_rows.new_tensor(np.stack([np.log(GRID), 1 / GRID, np.ones(len(GRID))]) / -math.log(4))
    return (of_rows.T @ of_grid).clamp_(LOG2_LEAST[dtype], 0).exp2_()


def _priors(ratio: Array, df: Array, share: Array) -> Array:
    """Each stratum's nonparametric maximum likelihood prior by EM, on narrow bins so that its cost does not grow."""
    logs = np.log(ratio.clip(1e-4, 1e4)), np.log(df)
    bins = group_codes(*(((values + 10) / width).astype(int) for values, width in zip(logs, (0.05, 0.15), strict=True)))
    ratio, df = (np.exp(np.bincount(bins, values) / np.bincount(bins)) for values in logs)
    likelihood = _likelihood(ratio, df).numpy()
    counts = np.stack([np.bincount(bins, row) for row in share])
    priors = np.full((len(counts), len(GRID)), 1 / len(GRID))
    for _ in range(EM_STEPS):
        priors = priors * (counts / (priors @ likelihood.T) @ likelihood) + FAR_TAIL
        priors = np.maximum(priors / priors.sum(1, keepdims=True), 1e-100)
    return priors
