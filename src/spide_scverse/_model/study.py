"""The design of the study, over units."""

from dataclasses import dataclass

import pandas as pd

from spide_scverse._arrays import Array


@dataclass(frozen=True)
class Contrast:
    """One coefficient of the condition."""

    name: str
    design: Array  # (units, columns): the condition's columns, with this coefficient's last
    reference: Array  # (units,) mask of the reference arm; both arms are empty for a continuous condition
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
