"""From columns of `obs` to the study design: units, intercepts, design matrices and contrasts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
from formulaic import model_matrix

from spide_scverse._arrays import Array, group_codes, per_group
from spide_scverse._data import limits
from spide_scverse._data.checks import replicates as checks
from spide_scverse._data.obs import in_natural_order
from spide_scverse._data.variables import is_labels, reference_first
from spide_scverse._model import Contrast, Exclusion, Note, Settings, Study

# Fewer pairs leave under two degrees of freedom within patients.
MIN_PAIRS = 3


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
    factors = [name for name in ("condition", "group") if name in cells]
    labelled = (piece >= 0) & cells[["sample", *factors]].notna().all(axis=1).to_numpy()
    if "condition" in cells and not is_labels(cells["condition"]):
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
    settings = _with_references(settings, units, names)
    study = _study(units, names, per_patient, settings)
    matrices = covariate_matrices(observed(cells[complete][per_cell]), names)
    cell_columns = np.zeros((len(cells), sum(matrix.shape[1] for matrix in matrices.values())))
    cell_columns[complete] = np.column_stack([cell_columns[complete, :0], *matrices.values()])
    kinds = dict.fromkeys(per_patient, "patient covariate") | dict.fromkeys(per_cell, "cell covariate")
    n_levels = {name: cells[name].nunique() for name in covariates if is_labels(cells[name])}
    notes = [Note(kinds[name], [names[name]], n_levels.get(name)) for name in covariates]
    notes += [Note("paired", [contrast.name]) for contrast in study.contrasts if contrast.paired]
    missing = _missing(cells[piece >= 0], names)
    return StudyCells(settings, study, unit, stratum, cell_columns, list(matrices), missing, notes)


def _codes(frame: pd.DataFrame) -> list[Array]:
    """Codes that do not depend on the order of a column's categories, so that a unit keeps its number."""
    columns = (in_natural_order(values.array) if is_labels(values) else values for _, values in frame.items())
    return [pd.factorize(values, sort=True)[0] for values in columns]


def _with_references(settings: Settings, units: pd.DataFrame, names: dict[str, str]) -> Settings:
    if "condition" not in units or not is_labels(units["condition"]):
        return settings
    arguments = {"condition": "reference"} | ({"group": "interaction_reference"} if "group" in units else {})
    limits.DESIGN_COLUMNS.check(np.prod([units[factor].nunique() for factor in arguments]), repr(names["condition"]))
    for factor, argument in arguments.items():
        ordered = reference_first(units[factor], getattr(settings, argument), argument, names[factor])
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
        contrasts = [_continuous_contrast(units, names["condition"])]
    checks.check_covariates(contrasts[0].design if contrasts else nothing, covariates, settings.condition)
    shown = units.reindex(columns=["sample", "condition", "group"], fill_value="").astype(str).astype("category")
    patient = units["sample"].cat.codes.to_numpy(int)
    return Study(shown, patient, np.column_stack([nothing, *covariates.values()]), tuple(contrasts))


def _continuous_contrast(units: pd.DataFrame, name: str) -> Contrast:
    scale, nobody = float(units["condition"].std()), np.zeros(len(units), bool)
    if "group" in units or not scale > 0:
        problem = "`interaction` needs levels" if scale > 0 else "it is the same in all patients"
        raise ValueError(f"The condition {name!r} is continuous, but {problem}. Pass a condition with levels.")
    design = _matrix("center(condition)", units) / scale
    return Contrast(f"per unit of {name}", design, nobody, nobody, _is_paired(units), scale, is_arm_difference=False)


def _level_contrasts(units: pd.DataFrame, names: dict[str, str], settings: Settings) -> Iterator[Contrast]:
    factors = {factor: names[factor] for factor in ("condition", "group") if factor in units}
    condition = reference_first(units["condition"], settings.reference, "reference", names["condition"])
    checks.check_arms(units, factors)
    reference, *levels = condition.cat.categories
    if "group" not in units:
        matrix = _matrix("condition", units.assign(condition=condition))
        for number, level in enumerate(levels):
            arms = (condition == reference).to_numpy(), (condition == level).to_numpy()
            design = np.roll(matrix, -1 - number, 1)
            yield Contrast(f"{level} - {reference}", design, *arms, _is_paired(units[arms[0] | arms[1]]))
        return

    group = reference_first(units["group"], settings.interaction_reference, "interaction_reference", names["group"])
    reference_group, *groups = group.cat.categories
    matrix = _matrix("condition * group", units.assign(condition=condition, group=group))
    # The interaction's columns follow the main effects, with the condition varying fastest.
    for number, (other, level) in enumerate(product(groups, levels), len(levels) + len(groups)):
        compared = condition.isin([reference, level])
        arms = (compared & (group == reference_group)).to_numpy(), (compared & (group == other)).to_numpy()
        name = f"({level} - {reference}) in {other} - ({level} - {reference}) in {reference_group}"
        paired = all(_is_paired(units[arm], 2) for arm in arms)
        yield Contrast(name, np.roll(matrix, -1 - number, 1), *arms, paired, is_arm_difference=False)


def _is_paired(units: pd.DataFrame, min_pairs: int = MIN_PAIRS) -> bool:
    """Whether enough patients are seen under several conditions to compare within patients alone."""
    several = units.groupby("sample", observed=True)["condition"].nunique() > 1
    return bool(several.sum() >= max(min_pairs, len(several) / 2))
