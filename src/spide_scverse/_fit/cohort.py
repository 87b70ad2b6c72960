"""What the scheduler is given: the user's settings, and the cohort as plain arrays."""

from dataclasses import dataclass

from spide_scverse._arrays import Array
from spide_scverse._cells.survey import Counts
from spide_scverse._stats.study import Study


@dataclass(frozen=True)
class Settings:
    """The arguments of `tl.fit` that shape its results."""

    sample_key: str
    condition: str | None
    reference: str | None
    interaction: str | None
    interaction_reference: str | None
    covariates: list[str]
    within: str | None
    index: list[str] | None
    niche: list[str] | None
    genes: list[str] | None
    sigmas: list[float]
    layer: str | None
    leakage: bool
    min_cells: int
    min_samples: int
    min_detected: int
    max_iter: int
    tol: float


@dataclass(frozen=True)
class Resources:
    """The arguments of `tl.fit` that shape only its speed."""

    block_size: int | None = None
    device: str = "cpu"
    n_jobs: int | None = None
    progress: bool = False


@dataclass(frozen=True)
class Cohort:
    """In the codes per cell, -1 stands for none."""

    counts: Counts
    genes: list[str]
    is_gene: Array  # (genes,): False for control probes
    types: list[str]
    niches: list[str]
    niche_of_type: Array  # (types,)
    densities: list[Array]  # per bandwidth (cells, niches), before log1p
    xy: Array  # (cells, 2), in µm from the section's corner
    section: Array  # (cells,): a connected piece of tissue
    cell_type: Array  # (cells,)
    unit: Array  # (cells,)
    stratum: Array  # (cells,): the intercept, ascending with the unit; none for cells that cannot be index cells
    covariates: Array  # (cells, columns)
    study: Study
