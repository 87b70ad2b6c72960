"""The user's arguments, once they have been checked."""

from dataclasses import dataclass, field
from typing import Any, Literal

from spide_scverse._model.method_rules import METHODS, Method

MethodName = Literal["moderated", "sandwich", "mixed", "two_stage"]
Random = Literal["intercept", "slope", "none"]
DfMethod = Literal["satterthwaite", "between"]
Stage1 = Literal["ols", "nb"]
Combine = Literal["cauchy", "brown"]
RegionMethod = Literal["score", "wald", "glmm"]
Procedure = Literal["bh", "hierarchical"]
Measure = Literal["counts", "intensity"]
Compared = Literal["reference", "all"]


@dataclass(frozen=True)
class Settings:
    """The arguments of `tl.fit` that shape its results."""

    sample_key: str
    sigmas: list[float]
    condition: str | None = None
    reference: str | None = None
    contrasts: Compared = "reference"
    event: str | None = None
    interaction: str | None = None
    interaction_reference: str | None = None
    covariates: list[str] = field(default_factory=list)
    within: str | None = None
    adjust: bool = True
    index: list[str] | None = None
    niche: list[str] | None = None
    genes: list[str] | None = None
    layer: str | None = None
    size_key: str | None = None
    measure: Measure = "counts"
    method: MethodName = "moderated"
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
    def rules(self) -> Method:
        return METHODS[self.method]

    @property
    def is_linear(self) -> bool:
        """Whether the cells get least squares, which takes any values and has no term for leakage."""
        return "stage1" in self.rules.arguments and self.stage1 == "ols"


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
