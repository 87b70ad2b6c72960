"""One region against its reference."""

from dataclasses import dataclass
from typing import Self

from spide_scverse._arrays import Array, each_field, group_codes


@dataclass(frozen=True)
class Comparison:
    """The cells of both, or pools of them, in order of section and cluster."""

    rows: Array  # (cells,): positions in the table
    xy: Array  # (cells, 2)
    section: Array  # (cells,), numbered from 0
    cluster: Array  # (cells,): a spatial block or a patient
    size: Array  # (cells,)
    columns: Array  # (cells, covariates + 1): the region's indicator last

    def __getitem__(self, cells: Array) -> Self:
        return each_field(self, lambda values: values[cells])

    @property
    def part(self) -> Array:
        """Numbers the cells of a cluster in a section."""
        return group_codes(self.section, self.cluster)
