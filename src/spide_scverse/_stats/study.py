"""The study's design over units, and the regressions that it asks for in one index type."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, group_codes, group_means

MAX_NICHE_SHIFT_T = 3.0


@dataclass(frozen=True)
class Contrast:
    """One coefficient of the condition."""

    name: str
    design: Array  # (units, columns): the condition's columns, with this coefficient's last
    reference: Array  # (units,) mask; empty arms for a continuous condition
    other: Array  # (units,) mask
    paired: bool
    scale: float = 1.0  # the units of a continuous condition in one unit of its column
    is_arm_difference: bool = True


@dataclass(frozen=True)
class Study:
    """A unit is a patient, split further where the condition or a section-level covariate varies within them."""

    units: pd.DataFrame  # `sample`, `condition` and `group`, as text
    patient: Array  # (units,)
    covariates: Array  # (units, columns)
    contrasts: tuple[Contrast, ...]


@dataclass(frozen=True)
class Regression:
    """Each column has a coefficient for the slope on each niche. Those of the last column are tested."""

    columns: Array  # (units, columns)
    patient: Array  # (units,)
    paired: bool = False
    levels: dict[int, Array] = field(default_factory=dict)  # by niche: one more column (units,), for its slope alone


def pooled_regression(study: Study, units: Array) -> Regression:
    """The mean slope of these units, at their mean covariates."""
    covariates = study.covariates[units]
    columns = np.column_stack([covariates - covariates.mean(0), np.ones(len(units))])
    return Regression(columns, group_codes(study.patient[units]))


def condition_regression(study: Study, contrast: Contrast, units: Array, level: Array) -> tuple[Regression, Array]:
    """One contrast, and the same contrast in the units' mean niches `level` (units, niches).

    Arms that differ in how much of a niche they have sit on different parts of one saturating curve, so that niche's
    slope is also regressed on its level.
    """
    patient = group_codes(study.patient[units])
    columns = np.column_stack([study.covariates, contrast.design])[units]
    block = patient if contrast.paired else np.zeros_like(patient)
    columns, level = (values - group_means(block, values)[block] for values in (columns, level))
    shift, t = _last_coefficient(columns, level, len(units) - block.max() - 1)
    shifted = np.flatnonzero(np.abs(t) > MAX_NICHE_SHIFT_T)
    if not contrast.paired:
        columns = np.column_stack([np.ones(len(units)), columns])
    levels = {niche: level[:, niche] / level[:, niche].std() for niche in shifted.tolist()}
    return Regression(columns, patient, contrast.paired, levels), shift


def mixed_regressions(study: Study, units: Array) -> list[Regression]:
    """One model with the condition and the covariates, with its intercept last and then each contrast last."""
    ones, patient = np.ones((len(units), 1)), np.arange(len(units))
    designs = [np.column_stack([study.covariates, contrast.design])[units] for contrast in study.contrasts]
    centred = [columns - columns.mean(0) for columns in designs or [study.covariates[units]]]
    orders = [(centred[0], ones), *((ones, columns) for columns in centred[: len(designs)])]
    return [Regression(np.hstack(order), patient) for order in orders]


def most_df(study: Study, contrast: Contrast | None) -> int:
    """The residual degrees of freedom of the units that a contrast, or the pooled test, rests on."""
    units = np.arange(len(study.units))
    if contrast is None:
        regression = pooled_regression(study, units)
    else:
        regression = condition_regression(study, contrast, units, np.zeros((len(units), 1)))[0]
    influence = abs(np.linalg.pinv(regression.columns, 1e-9)[-1])
    carries = (influence > 1e-6 * influence.max()) | (contrast is None or not contrast.other.any())
    n_patients = len(set(regression.patient[carries]))
    n_fitted = np.linalg.matrix_rank(regression.columns[carries], 1e-9) + n_patients * regression.paired
    return int(min(carries.sum() - n_fitted, n_patients - 1))


def _last_coefficient(columns: Array, outcome: Array, df: int) -> tuple[Array, Array]:
    """Least squares on centred data: the last column's coefficient and its t statistic, for each outcome."""
    inverse = np.linalg.pinv(columns, 1e-9)
    df -= round(np.trace(inverse @ columns))
    coefficients = inverse @ outcome
    variance = ((outcome - columns @ coefficients) ** 2).sum(0) / max(df, 1) * (inverse[-1] ** 2).sum()
    return coefficients[-1], coefficients[-1] / np.sqrt(variance + 1e-18) * (df > 0)
