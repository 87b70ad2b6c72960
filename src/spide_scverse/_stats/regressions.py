"""The regressions over units that the study's design asks for in one index type."""

from dataclasses import dataclass, field

import numpy as np
import torch

from spide_scverse._arrays import Array, group_codes, group_means
from spide_scverse._model import Contrast, Study
from spide_scverse._stats.least_squares import UnitDesign

# Adjusting costs a seventh of the true calls, so it is kept for arms that clearly differ.
MAX_NICHE_SHIFT_T = 3.0


@dataclass(frozen=True)
class Regression:
    """Each column has a coefficient for the slope on each niche. Those of the last column are tested."""

    columns: Array  # (units, columns)
    patient: Array  # (units,)
    paired: bool = False
    # By niche: one more column (units,), for its slope alone.
    niche_means: dict[int, Array] = field(default_factory=dict)
    arms: tuple[Array, ...] = ()  # as in `UnitDesign`


def pooled_regression(study: Study, units: Array) -> Regression:
    """The mean slope of these units, at their mean covariates."""
    covariates = study.covariates[units]
    columns = np.column_stack([covariates - covariates.mean(0), np.ones(len(units))])
    return Regression(columns, group_codes(study.patient[units]))


def condition_regression(study: Study, contrast: Contrast, units: Array, mean_niche: Array) -> tuple[Regression, Array]:
    """One contrast, and the same contrast in the units' mean niches `mean_niche` (units, niches).

    Arms that differ in how much of a niche they have sit on different parts of one saturating curve, so that niche's
    slope is also regressed on its mean.
    """
    patient = group_codes(study.patient[units])
    columns = np.column_stack([study.covariates, contrast.design])[units]
    group = patient if contrast.paired else np.zeros_like(patient)
    columns, mean_niche = (values - group_means(group, values)[group] for values in (columns, mean_niche))
    shift, t = _last_coefficient(columns, mean_niche, len(units) - group.max() - 1)
    shifted = np.flatnonzero(np.abs(t) > MAX_NICHE_SHIFT_T)
    if contrast.is_arm_difference and not (contrast.paired or study.covariates.size or len(shifted)):
        # The other arms say nothing of these two, and their columns would cost the cube of their number.
        columns = np.column_stack([contrast.reference | contrast.other, contrast.other])[units].astype(float)
        arms = tuple(np.flatnonzero(arm[units]) for arm in (contrast.reference, contrast.other))
        are_apart = all(map(len, arms)) and not set(patient[arms[0]]) & set(patient[arms[1]])
        return Regression(columns, patient, arms=arms * are_apart), shift
    if not contrast.paired:
        columns = np.column_stack([np.ones(len(units)), columns])
    niche_means = {niche: mean_niche[:, niche] / mean_niche[:, niche].std() for niche in shifted.tolist()}
    return Regression(columns, patient, contrast.paired, niche_means), shift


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


def unit_design(regression: Regression, n_niches: int = 1, device: torch.device | str = "cpu") -> UnitDesign:
    means = np.zeros((len(regression.columns), n_niches, len(regression.niche_means)))
    for number, (niche, values) in enumerate(regression.niche_means.items()):
        means[:, niche, number] = values
    columns = regression.columns
    arrays = means, columns, np.arange(means.shape[-1] + columns.shape[1] * n_niches)[-n_niches:], regression.patient
    dense, per_niche, tested, patient = (torch.as_tensor(array, device=device) for array in arrays)
    arms = tuple(torch.as_tensor(arm, device=device) for arm in regression.arms)
    return UnitDesign(dense, per_niche, tested, patient, regression.paired, arms=arms)
