"""The cohort and the design of its study, as plain arrays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array
from spide_scverse._model.niche import Niche


class Counts(Protocol):
    """A picklable source of counts, cells by genes."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def is_lazy(self) -> bool:
        """Whether a copy of the source carries no counts, only the way to them."""

    def map[Result](self, function: Callable[[slice, slice, Any], Result]) -> Iterator[Result]:
        """Apply a function to the cells, genes and counts of pieces that cover the matrix once, dense or CSR."""

    def read(self, cells: Array, genes: Array) -> Array:
        """The dense counts of some cells and ascending genes, in one pass. They may be a view."""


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


@dataclass(frozen=True)
class Cohort:
    """In the codes per cell, -1 stands for none."""

    counts: Counts
    is_normalised: bool  # the values are not counts
    genes: list[str]
    is_gene: Array  # (genes,): False for control probes and other features
    size: Array | None  # (cells,): the counts over the whole panel, where the user gave them
    types: list[str]
    niches: list[Niche]
    niche_values: dict[float, Array]  # per bandwidth (cells, niches), as stored
    adjust: bool  # whether ligands and gradients are taken with the cell types' niches held fixed
    xy: Array  # (cells, 2), in µm from the section's corner
    section: Array  # (cells,): a connected piece of tissue
    section_names: Array  # (sections,)
    cell_type: Array  # (cells,)
    unit: Array  # (cells,)
    stratum: Array  # (cells,): the intercept, ascending with the unit; none for cells that cannot be index cells
    covariates: Array  # (cells, columns)
    study: Study
    weights: Array | None = None  # (spots, types). Every spot then has the `cell_type` 0
    units_of_genes: Array | None = None  # (genes,): the user's value for one count, where they are not counts
