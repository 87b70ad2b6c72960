"""Checks of the study design."""

from dataclasses import replace

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array
from spide_scverse._messages import listed
from spide_scverse._model import MIN_SANDWICH_DF, Settings, Study
from spide_scverse._stats.regressions import most_df

# A few sections may lie wholly in one region, but they must not carry the contrast.
MAX_SHARE_UNDER_ONE_CONDITION = 0.1
# With fewer, a call would describe two or three patients.
MIN_EVENTS = 5


def check_one_patient_per_section(cells: pd.DataFrame, sample_key: str, library_key: str | None) -> None:
    """`cells` has `section`, `sample` and, if there is one, `condition`."""
    by_section = cells.groupby("section", observed=True)
    n_samples = by_section["sample"].nunique()
    if n_samples.max() <= 1:
        return
    section = n_samples.idxmax()
    message = (
        f"With library_key={library_key!r}, section {section!r} holds {n_samples.max()} patients of {sample_key!r}. "
        "A section is one piece of one patient's tissue: run `tl.niches` with a `library_key` that names the cores, "
        "not the slide."
    )
    if "condition" in cells and by_section["condition"].nunique().max() == 1:
        message += (
            f" If {sample_key!r} names spatial blocks, they cannot be the replicates of a condition that is the same "
            "over each section: give `sample_key` the patients."
        )
    raise ValueError(message)


def check_condition_within_sections(cells: pd.DataFrame, names: dict[str, str]) -> None:
    """For spatial blocks as the replicates."""
    for factor in cells.columns.intersection(["condition", "group"]):
        if (cells.groupby("section")[factor].transform("nunique") == 1).mean() > MAX_SHARE_UNDER_ONE_CONDITION:
            raise ValueError(
                f"{names['sample']!r} names spatial blocks, which cannot be the replicates of {names[factor]!r}: it is "
                "the same over whole sections, so the blocks would only show that those sections differ. Give "
                "`sample_key` the patients, or leave the condition out."
            )


def check_one_unit_per_patient(sample: pd.Series, method: str) -> None:
    if sample.duplicated().any():
        raise ValueError(
            f"method={method!r} takes one condition and one value of each covariate per patient, but they vary within "
            f"{listed(sample[sample.duplicated()].unique())}. Use the default method, which compares within patients."
        )


def check_enough_patients(sample: pd.Series, sample_key: str, min_samples: int) -> None:
    if sample.nunique() < min_samples:
        raise ValueError(
            f"{sample_key!r} has {sample.nunique()} patients with complete labels, and min_samples is {min_samples}. "
            "Patients are the replicates. With too few, the sections or the blocks of `tl.spatial_blocks` can stand in "
            "as `sample_key`, but the conclusions are then about those sections only."
        )


def check_arms(units: pd.DataFrame, factors: dict[str, str]) -> None:
    """Every arm needs two patients. `factors` maps columns of `units` to the user's names."""
    for factor, name in factors.items():
        if units[factor].nunique() < 2:
            raise ValueError(f"{name!r} has one level only ({listed(units[factor].unique())}), so nothing to compare.")
    patients = units.groupby(list(factors), observed=False)["sample"].nunique()
    if patients.min() < 2:
        raise ValueError(
            f"The arm {patients.idxmin()!r} of {listed(factors.values())} has "
            f"{'one patient' if patients.min() else 'no patient'}. Patients are the replicates, and each arm needs at "
            "least two: join it to another arm, or set its label to NaN to leave it out."
        )


def check_covariates(condition: Array, covariates: dict[str, Array], condition_name: str | None) -> None:
    """Refuse patient-level covariates that the condition cannot be told from, or that use up the patients."""
    if not covariates:
        return

    def rank(*columns: Array) -> int:
        return int(np.linalg.matrix_rank(np.column_stack([np.ones(len(condition)), *columns])))

    for names in [*([name] for name in covariates), list(covariates)]:
        columns = [covariates[name] for name in names]
        if rank(*columns, condition) < rank(*columns) + condition.shape[1]:
            raise ValueError(
                f"The covariate {listed(names)} is confounded with the condition {condition_name!r}: no patients tell "
                "their effects apart. Leave it out of `covariates`, and bear in mind that a call may be due to either."
            )
    if len(condition) - rank(*covariates.values(), condition) < 2:
        raise ValueError(
            f"The covariates {listed(covariates)} leave fewer than 2 degrees of freedom among {len(condition)} "
            "patients. Use fewer `covariates`, or fewer levels."
        )


def check_continuous(condition: pd.Series, section: Array, name: str) -> None:
    if (condition.groupby(section).nunique() > 1).any():
        raise ValueError(
            f"The continuous condition {name!r} varies within a section. It must be one number per patient or "
            "section; to adjust for a number per cell, pass it in `covariates`."
        )


def check_one_outcome_per_patient(cells: pd.DataFrame, names: dict[str, str]) -> None:
    for variable in ("condition", "event"):
        varies = cells.groupby("sample", observed=True)[variable].nunique() > 1
        if varies.any():
            raise ValueError(
                f"{names[variable]!r} varies within {listed(varies.index[varies])}. Survival takes one time and one "
                "event per patient: give all of a patient's cells the same values."
            )


def check_enough_events(n_events: int, n_columns: int, name: str) -> None:
    if n_events < MIN_EVENTS + n_columns:
        raise ValueError(
            f"event={name!r} has {n_events} events, which is too few: survival takes {MIN_EVENTS}, and one more for "
            "each column of the patients' `covariates`. Use an outcome with more events"
            f"{', or fewer covariates' * (n_events >= MIN_EVENTS)}."
        )


def check_something_to_test(study: Study, settings: Settings) -> None:
    """Refuse a design whose sandwich would reach the least degrees of freedom only if all patients weighed the same."""
    if settings.rules.min_df < MIN_SANDWICH_DF:
        return
    if max(most_df(study, contrast) for contrast in study.contrasts or [None]) > settings.rules.min_df:
        return
    if not study.contrasts:
        fix = "It takes four patients, and one more for each column of `covariates`."
    elif most_df(replace(study, covariates=study.covariates[:, :0]), study.contrasts[0]) > settings.rules.min_df:
        fix = (
            f"Once {listed(settings.covariates)} is adjusted for, too few patients are left to tell the conditions "
            "apart. Leave it out of `covariates`, and bear in mind that a call may be due to either."
        )
    else:
        fix = "It takes three patients per arm, or four pairs. Leave `condition` out for the pooled test alone."
    raise ValueError(f"This design can test nothing: it leaves at most 2 degrees of freedom between patients. {fix}")
