"""What the scheduler is given: the user's settings, and the cohort as plain arrays."""

from dataclasses import dataclass, field
from typing import Any, Literal

from spide_scverse._arrays import Array
from spide_scverse._cells.survey import Counts
from spide_scverse._stats.study import Study

Method = Literal["moderated", "sandwich", "mixed", "two_stage"]
Random = Literal["intercept", "slope", "none"]
DfMethod = Literal["satterthwaite", "between"]
Stage1 = Literal["ols", "nb"]
Combine = Literal["cauchy", "brown"]
RegionMethod = Literal["score", "wald", "glmm"]
Procedure = Literal["bh", "hierarchical"]


@dataclass(frozen=True)
class Settings:
    """The arguments of `tl.fit` that shape its results."""

    sample_key: str
    sigmas: list[float]
    condition: str | None = None
    reference: str | None = None
    interaction: str | None = None
    interaction_reference: str | None = None
    covariates: list[str] = field(default_factory=list)
    within: str | None = None
    index: list[str] | None = None
    niche: list[str] | None = None
    genes: list[str] | None = None
    layer: str | None = None
    size_key: str | None = None
    method: Method = "moderated"
    random: Random = "intercept"
    df_method: DfMethod = "satterthwaite"
    stage1: Stage1 = "ols"
    ridge: float = 0
    leakage: bool = True
    min_cells: int = 10
    min_samples: int = 4
    min_detected: int = 100
    max_iter: int = 50
    tol: float = 0.01

    @property
    def is_linear(self) -> bool:
        """Whether the cells get least squares, which takes any values and has no term for leakage."""
        return self.method == "two_stage" and self.stage1 == "ols"


@dataclass(frozen=True)
class Options:
    """The arguments of `tl.test`."""

    min_samples: int
    weighted: bool = False
    combine: Combine = "cauchy"
    procedure: Procedure = "bh"


@dataclass(frozen=True)
class Resources:
    """The arguments of `tl.fit` that shape only its speed."""

    block_size: int | None = None
    device: str = "cpu"
    n_jobs: int = 1
    progress: bool = False
    client: Any = None  # of dask.distributed


@dataclass(frozen=True)
class Cohort:
    """In the codes per cell, -1 stands for none."""

    counts: Counts
    is_normalised: bool  # the values are not counts
    genes: list[str]
    is_gene: Array  # (genes,): False for control probes and other features
    size: Array | None  # (cells,): the counts over the whole panel, where the user gave them
    types: list[str]
    niches: list[str]
    niche_of_type: Array  # (types,)
    densities: list[Array]  # per bandwidth (cells, niches), before log1p
    xy: Array  # (cells, 2), in µm from the section's corner
    section: Array  # (cells,): a connected piece of tissue
    section_names: Array  # (sections,)
    cell_type: Array  # (cells,)
    unit: Array  # (cells,)
    stratum: Array  # (cells,): the intercept, ascending with the unit; none for cells that cannot be index cells
    covariates: Array  # (cells, columns)
    study: Study
