"""Whether two types lie together, and whether the condition changes that: the patients' ratios through the sandwich."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from spide_scverse._analyses.pair_ratios import Ratios
from spide_scverse._arrays import Array, join, membership
from spide_scverse._model import MIN_SANDWICH_DF, Contrast, Status, Study
from spide_scverse._results.columns import ALPHA, by_pvalue, inference_columns
from spide_scverse._results.left_out import REASONS
from spide_scverse._stats.across import across_patients
from spide_scverse._stats.combining import cauchy, student_errors, student_pvalue
from spide_scverse._stats.components import slope_variance
from spide_scverse._stats.least_squares import UnitDesign, weigh
from spide_scverse._stats.regressions import condition_regression, pooled_regression, unit_design

# Two types that never meet have a ratio of zero, which has no logarithm and no noise to weigh patients by.
MIN_RATIO = 0.01
# In pairs of neighbours per patient. Patients who all happen to have no such pair agree too well.
MIN_ERROR = 0.5


@dataclass(frozen=True)
class Tested:
    """Each is (pairs,), and NaN where the pair is not tested."""

    estimate: Array
    variance: Array
    df: Array
    baseline: Array  # the ratio that the estimate adds to


def pair_tables(
    ratios: Ratios, pairs: pd.DataFrame, study: Study, sigmas: list[float], min_samples: int
) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """The tests of `pairs`, whose `index_type` and `niche_type` are coded as in the ratios; and those left untested."""
    at = slice(None), *(pairs[name].cat.codes.to_numpy() for name in ("index_type", "niche_type"))
    chosen = Ratios(ratios.observed[at], ratios.standardised[at], ratios.precision[at])
    names = pd.Index(["pooled", *(contrast.name for contrast in study.contrasts)])
    tables, untested = [], []
    for name, contrast in zip(names, [None, *study.contrasts], strict=True):
        table, reason = _table(chosen, study, contrast, np.array(sigmas), min_samples)
        labels = pairs.assign(contrast=pd.Categorical([name] * len(pairs), names))
        tables.append(labels.join(table, how="inner"))
        untested.append(labels.assign(kind="pair", reason=reason).drop(table.index))
    return by_pvalue(tables), untested


def _table(
    ratios: Ratios, study: Study, contrast: Contrast | None, sigmas: Array, min_samples: int
) -> tuple[pd.DataFrame, Array]:
    """One contrast's rows, each at its best bandwidth, indexed by pair; and why a pair would have none."""
    n_samples, n_reference, n_other = _patients(ratios.precision > 0, study, contrast)
    has_arms = contrast is not None and contrast.other.any()
    too_few = {
        f"fewer than {min_samples} patients have enough of both types within reach": n_samples < min_samples,
        REASONS[Status.EMPTY_ARM]: (np.minimum(n_reference, n_other) < 2) & has_arms,
    }
    reason = np.select([lacks.all(0) for lacks in too_few.values()], list(too_few), REASONS[Status.FEW_DF].format(2))
    found = join(list(_by_bandwidth(ratios, study, contrast)), np.stack)
    tested = ~np.any(list(too_few.values()), 0) & (found.df >= MIN_SANDWICH_DF) & (found.variance > 0)
    pvalues = student_pvalue(found.estimate, np.where(tested, found.variance, np.nan), found.df)

    pair = np.flatnonzero(tested.any(0))
    best = np.nanargmin(pvalues[:, pair], 0), pair
    estimate, baseline, df = found.estimate[best], found.baseline[best], found.df[best]
    error, half_width = student_errors(found.variance[best], df, ALPHA / tested.sum(0)[pair])
    log2fc = np.log2((baseline + estimate).clip(MIN_RATIO) / baseline.clip(MIN_RATIO))
    columns = {
        "sigma": sigmas[best[0]],
        **inference_columns(estimate, error, half_width, df, cauchy(pvalues.T[pair]), log2fc=log2fc),
        "n_bandwidths": ((pvalues[:, pair] < ALPHA) & (found.estimate[:, pair] * estimate > 0)).sum(0),
        "n_samples": n_samples[best],
    }
    if contrast is not None:
        columns |= {"n_reference": n_reference[best], "n_other": n_other[best]}
    return pd.DataFrame(columns, pair), reason


def _patients(known: Array, study: Study, contrast: Contrast | None) -> Array:
    """The patients (3, bandwidths, pairs) who are compared, and those in each arm."""
    reference, other = (contrast.reference, contrast.other) if contrast else np.zeros((2, len(study.units)), bool)
    of_unit = membership(study.patient).T
    groups = reference | other | ~other.any(), reference, other
    return np.array([[((one & units) @ of_unit > 0).sum(1) for one in known] for units in groups])


def _by_bandwidth(ratios: Ratios, study: Study, contrast: Contrast | None) -> Iterator[Tested]:
    """The pooled test is against shuffles as they are. Conditions are compared at one composition."""
    units = np.arange(len(study.units))
    if contrast is None:
        design = unit_design(pooled_regression(study, units))
        for ratio, precision in zip(ratios.observed, ratios.precision, strict=True):
            estimate, variance, df, _ = _regress(ratio, precision, design)
            yield Tested(estimate - 1, variance, df, np.ones_like(df))
        return
    design = unit_design(condition_regression(study, contrast, units, np.zeros((len(units), 1)))[0])
    for ratio, precision in zip(ratios.standardised, ratios.precision, strict=True):
        estimate, variance, df, weight = _regress(ratio, precision, design)
        baseline = _mean(ratio, weight * (contrast.reference | (not contrast.is_arm_difference)))
        yield Tested(estimate / contrast.scale, variance / contrast.scale**2, df, baseline)


def _regress(ratio: Array, precision: Array, design: UnitDesign) -> tuple[Array, Array, Array, Array]:
    """The estimates, variances and degrees of freedom of ratios (pairs, units), and the units' weights.

    Relative to its pair's mean, a ratio varies between patients by an amount that all pairs share.
    """
    level = _mean(ratio, precision / (1 + precision)).clip(MIN_RATIO)
    information = torch.tensor(precision * level[:, None])[..., None, None]
    evidence = torch.tensor(precision * ratio)[..., None]
    weighted = weigh(information, evidence, slope_variance(information, evidence, design, torch.arange(len(ratio))))
    found = across_patients(weighted, design).estimates().at(slice(None), 0)
    weight = weighted.precision[..., 0, 0].numpy()
    least = found.model_variance * _mean(weight * (MIN_ERROR / precision.clip(1)) ** 2, weight)
    return found.estimate * level, np.maximum(found.variance * level**2, least), found.df, weight


def _mean(values: Array, weights: Array) -> Array:
    return np.asarray((values * weights).sum(1) / weights.sum(1).clip(1e-30))
