"""The cohort as plain arrays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from scipy import sparse

from spide_scverse._arrays import Array
from spide_scverse._model.niche import Niche
from spide_scverse._model.study import Study

Result = TypeVar("Result")


class Counts(Protocol):
    """A picklable source of counts, cells by genes."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def is_lazy(self) -> bool:
        """Whether a copy of the source carries no counts, only the way to them."""

    def map(self, function: Callable[[slice, slice, sparse.csr_array], Result]) -> Iterator[Result]:
        """Apply a function to the cells, genes and counts of pieces that cover the matrix once."""

    def read(self, cells: Array, genes: Array) -> Array:
        """The dense counts of some cells and ascending genes, in one pass."""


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
    xy: Array  # (cells, 2), in µm from the section's corner
    section: Array  # (cells,): a connected piece of tissue
    section_names: Array  # (sections,)
    cell_type: Array  # (cells,)
    unit: Array  # (cells,)
    stratum: Array  # (cells,): the intercept, ascending with the unit; none for cells that cannot be index cells
    covariates: Array  # (cells, columns)
    study: Study
