"""From columns of `obs` to the study design: units, intercepts, design matrices and contrasts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np
import pandas as pd
from formulaic import model_matrix
from natsort import natsorted

from spide_scverse._arrays import Array, group_codes, per_group
from spide_scverse._data import limits
from spide_scverse._data.checks import replicates as checks
from spide_scverse._data.obs import in_natural_order
from spide_scverse._data.variables import is_labels, reference_first
from spide_scverse._model import Contrast, Exclusion, Note, Settings, Study
from spide_scverse._stats.cox import martingale_residuals

# Fewer pairs leave under two degrees of freedom within patients.
MIN_PAIRS = 3
# In events. Outcomes that the covariates predict without error leave only the error of the fit.
MIN_RESIDUAL_SD = 1e-3


@dataclass(frozen=True)
class StudyCells:
    """The study, and each cell's place in it."""

    settings: Settings  # with the references that were chosen
    study: Study
    unit: Array  # (cells,)
    stratum: Array  # (cells,)
    covariates: Array  # (cells, columns)
    cell_covariates: list[str]
    exclusions: list[Exclusion]
    notes: list[Note]


def read_design(cells: pd.DataFrame, names: dict[str, str], piece: Array, settings: Settings) -> StudyCells:
    """`piece` is each cell's connected section, or -1 for a cell that has no niches."""
    factors = [name for name in ("condition", "event", "group") if name in cells]
    labelled = (piece >= 0) & cells[["sample", *factors]].notna().all(axis=1).to_numpy()
    if "event" in cells:
        checks.check_one_outcome_per_patient(cells[labelled], names)
    elif "condition" in cells and not is_labels(cells["condition"]):
        checks.check_continuous(cells["condition"][labelled], piece[labelled], names["condition"])
    covariates = [name for name in cells if str(name).startswith("covariate")]
    part = group_codes(piece[labelled], *_codes(cells[labelled][factors]))
    per_patient = [name for name in covariates if (cells[name][labelled].groupby(part).nunique() <= 1).all()]
    per_cell = [name for name in covariates if name not in per_patient]

    of_unit = ["sample", *factors, *per_patient]
    has_unit = labelled & cells[of_unit].notna().all(axis=1).to_numpy()
    complete = has_unit & cells.notna().all(axis=1).to_numpy()
    checks.check_enough_patients(cells["sample"][complete], names["sample"], settings.min_samples)
    unit, stratum = np.full(len(cells), -1), np.full(len(cells), -1)
    unit[has_unit] = group_codes(*_codes(cells[has_unit][of_unit]))
    stratum[complete] = group_codes(unit[complete], piece[complete], *_codes(cells[complete].filter(["within"])))
    limits.UNITS.check(unit.max() + 1, "This design")

    units = observed(cells[of_unit].iloc[per_group(unit[has_unit], np.flatnonzero(has_unit))])
    if "event" in units:
        units["condition"] = _excess_events(units, per_patient, names)
    settings = _with_references(settings, units, names)
    study = _study(units, names, per_patient, settings)
    matrices = covariate_matrices(observed(cells[complete][per_cell]), names)
    cell_columns = np.zeros((len(cells), sum(matrix.shape[1] for matrix in matrices.values())))
    cell_columns[complete] = np.column_stack([cell_columns[complete, :0], *matrices.values()])
    kinds = dict.fromkeys(per_patient, "patient covariate") | dict.fromkeys(per_cell, "cell covariate")
    n_levels = {name: cells[name].nunique() for name in covariates if is_labels(cells[name])}
    notes = [Note(kinds[name], [names[name]], n_levels.get(name)) for name in covariates]
    notes += [Note("paired", [contrast.name]) for contrast in study.contrasts if contrast.paired]
    if "event" in units:
        notes.append(Note("survival", [names["event"]], int(units.drop_duplicates("sample")["event"].sum())))
    missing = _missing(cells[piece >= 0], names)
    return StudyCells(settings, study, unit, stratum, cell_columns, list(matrices), missing, notes)


def _codes(frame: pd.DataFrame) -> list[Array]:
    """Codes that do not depend on the order of a column's categories, so that a unit keeps its number."""
    columns = (in_natural_order(values.array) if is_labels(values) else values for _, values in frame.items())
    return [pd.factorize(values, sort=True)[0] for values in columns]


def _excess_events(units: pd.DataFrame, covariates: list[str], names: dict[str, str]) -> Array:
    """The martingale residual of each unit's patient, under a Cox model of the covariates that patients have one of."""
    constant = [name for name in covariates if units.groupby("sample", observed=True)[name].nunique().max() == 1]
    patients = units.drop_duplicates("sample")
    columns = np.column_stack([np.empty((len(patients), 0)), *covariate_matrices(patients[constant], names).values()])
    event = patients["event"].to_numpy(bool)
    checks.check_enough_events(int(event.sum()), columns.shape[1], names["event"])
    residuals = martingale_residuals(patients["condition"].to_numpy(), event, columns)
    if residuals.std() < MIN_RESIDUAL_SD:
        raise ValueError(
            f"Nothing is left to explain in {names['condition']!r}: the patients' outcomes are all the same, or follow "
            "from the covariates. Check the times, and leave out any covariate that was made from them."
        )
    return residuals[pd.factorize(units["sample"])[0]].round(8)


def _with_references(settings: Settings, units: pd.DataFrame, names: dict[str, str]) -> Settings:
    if "condition" not in units or not is_labels(units["condition"]):
        if settings.contrasts == "all":
            raise ValueError(
                f"contrasts='all' compares levels, but {names['condition']!r} is continuous. Leave `contrasts` out or, "
                "if the numbers stand for groups, name one in `reference=`."
            )
        return settings
    arguments = {"condition": "reference"} | ({"group": "interaction_reference"} if "group" in units else {})
    limits.DESIGN_COLUMNS.check(np.prod([units[factor].nunique() for factor in arguments]), repr(names["condition"]))
    for factor, argument in arguments.items():
        given = getattr(settings, argument)
        if given is None and settings.contrasts == "all":
            given = units[factor].cat.categories[0]
        ordered = reference_first(units[factor], given, argument, names[factor])
        settings = replace(settings, **{argument: ordered.cat.categories[0]})
    return settings


def observed(frame: pd.DataFrame) -> pd.DataFrame:
    used = {str(name): values.cat.remove_unused_categories() for name, values in frame.items() if is_labels(values)}
    return frame.assign(**used).reset_index(drop=True)


def _missing(cells: pd.DataFrame, names: dict[str, str]) -> list[Exclusion]:
    """The cells that lack a value, by the first value that they lack and by patient."""
    exclusions, n_cells = [], cells["sample"].value_counts()
    for variable, name in names.items():
        lacking, cells = cells["sample"][cells[variable].isna()], cells[cells[variable].notna()]
        for sample, n in lacking.astype(object).fillna("").value_counts().sort_index().items():
            kind = "patient" if n == n_cells.get(sample) else "cells"
            exclusions.append(Exclusion(kind, f"no value in obs[{name!r}]", str(sample) or None, n_cells=n))
    return exclusions


def covariate_matrices(frame: pd.DataFrame, names: dict[str, str]) -> dict[str, Array]:
    """Each covariate's standardised columns, under the user's name. A constant has none."""
    varying = [str(name) for name in frame if frame[name].nunique() > 1]
    widths = [frame[name].nunique() - 1 if is_labels(frame[name]) else 1 for name in varying]
    if varying:
        limits.DESIGN_COLUMNS.check(sum(widths), f"`covariates`, mostly for {names[varying[np.argmax(widths)]]!r},")
    matrices = {names[name]: _matrix(name, frame) for name in varying}
    return {name: (matrix - matrix.mean(0)) / matrix.std(0) for name, matrix in matrices.items()}


def _matrix(formula: str, frame: pd.DataFrame) -> Array:
    """The columns beside the intercept, in treatment coding. The levels go in as numbers, so that labels stay text."""
    coded = {str(name): values.cat.codes.astype("category") for name, values in frame.items() if is_labels(values)}
    return np.asarray(model_matrix(formula, frame.assign(**coded), context={}), float)[:, 1:]


def _study(units: pd.DataFrame, names: dict[str, str], per_patient: list[str], settings: Settings) -> Study:
    covariates, nothing = covariate_matrices(units[per_patient], names), np.empty((len(units), 0))
    if "condition" not in units:
        contrasts = []
    elif is_labels(units["condition"]):
        contrasts = list(_level_contrasts(units, names, settings))
    else:
        contrasts = [_continuous_contrast(units, names)]
    checks.check_covariates(contrasts[0].design if contrasts else nothing, covariates, settings.condition)
    shown = units.reindex(columns=["sample", "condition", "group"], fill_value="").astype(str).astype("category")
    patient = units["sample"].cat.codes.to_numpy(int)
    return Study(shown, patient, np.column_stack([nothing, *covariates.values()]), tuple(contrasts))


def _continuous_contrast(units: pd.DataFrame, names: dict[str, str]) -> Contrast:
    name, scale, nobody = names["condition"], float(units["condition"].std()), np.zeros(len(units), bool)
    if "group" in units or not scale > 0:
        problem = "`interaction` needs levels" if scale > 0 else "it is the same in all patients"
        raise ValueError(f"The condition {name!r} is continuous, but {problem}. Pass a condition with levels.")
    design = _matrix("center(condition)", units) / scale
    label = "hazard of the event" if "event" in units else f"per unit of {name}"
    return Contrast(label, design, nobody, nobody, _is_paired(units), scale, is_arm_difference=False)


def _level_contrasts(units: pd.DataFrame, names: dict[str, str], settings: Settings) -> Iterator[Contrast]:
    checks.check_arms(units, {factor: names[factor] for factor in ("condition", "group") if factor in units})
    conditions = _compared(units["condition"], settings.reference, settings)
    groups = _compared(units["group"], settings.interaction_reference, settings) if "group" in units else []
    limits.CONTRASTS.check(len(conditions) * max(len(groups), 1), repr(names["condition"]))
    if not groups:
        yield from (_difference(units, *pair) for pair in conditions)
    for of_groups, of_conditions in product(groups, conditions):
        yield _difference_of_differences(units, *of_conditions, *of_groups)


def _compared(values: pd.Series, reference: str | None, settings: Settings) -> list[tuple[str, str]]:
    """Pairs of a reference and a level. Beyond the reference, no sign depends on the order of the categories."""
    levels = [level for level in values.cat.categories if level != reference]
    others = combinations(natsorted(sorted(levels)), 2) if settings.contrasts == "all" else ()
    return [*((str(reference), level) for level in levels), *others]


def _column_of(values: pd.Series, reference: str, level: str) -> tuple[pd.Series, int]:
    """The labels with the reference first, and the level's place among the others."""
    others = values.cat.categories.drop(reference).tolist()
    return values.cat.reorder_categories([reference, *others]), others.index(level)


def _difference(units: pd.DataFrame, reference: str, level: str) -> Contrast:
    condition, number = _column_of(units["condition"], reference, level)
    design = np.roll(_matrix("condition", units.assign(condition=condition)), -1 - number, 1)
    arms = (condition == reference).to_numpy(), (condition == level).to_numpy()
    return Contrast(f"{level} - {reference}", design, *arms, _is_paired(units[arms[0] | arms[1]]))


def _difference_of_differences(units: pd.DataFrame, reference: str, level: str, first: str, other: str) -> Contrast:
    condition, of_level = _column_of(units["condition"], reference, level)
    group, of_group = _column_of(units["group"], first, other)
    matrix = _matrix("condition * group", units.assign(condition=condition, group=group))
    # The interaction's columns follow the main effects, with the condition varying fastest.
    n_levels, n_groups = condition.nunique() - 1, group.nunique() - 1
    number = n_levels + n_groups + of_group * n_levels + of_level
    compared = condition.isin([reference, level])
    arms = (compared & (group == first)).to_numpy(), (compared & (group == other)).to_numpy()
    name = f"({level} - {reference}) in {other} - ({level} - {reference}) in {first}"
    paired = all(_is_paired(units[arm], 2) for arm in arms)
    return Contrast(name, np.roll(matrix, -1 - number, 1), *arms, paired, is_arm_difference=False)


def _is_paired(units: pd.DataFrame, min_pairs: int = MIN_PAIRS) -> bool:
    """Whether enough patients are seen under several conditions to compare within patients alone."""
    several = units.groupby("sample", observed=True)["condition"].nunique() > 1
    return bool(several.sum() >= max(min_pairs, len(several) / 2))
