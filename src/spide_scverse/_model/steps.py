"""What each step keeps, beside the record of a fit."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array
from spide_scverse._model.cohort import Cohort
from spide_scverse._model.niche import Niche
from spide_scverse._model.notes import Exclusion, Note
from spide_scverse._model.record import Fit
from spide_scverse._model.settings import Options, Settings


@dataclass(frozen=True)
class NicheInfo:
    """How the niches in `obsm` were made, and what their columns are."""

    cluster_key: str | None  # None for spots
    library_key: str | None
    spatial_key: str | None  # None for the centroids of a SpatialData's elements
    coordinate_system: str | None
    um_per_unit: float
    edge: str
    sigmas: list[float]
    types: list[str]
    niches: list[Niche]
    notes: list[Note]
    fingerprint: str
    proportions_key: str | None = None


@dataclass(frozen=True)
class FitInfo:
    """How the fit was made, and from what."""

    settings: Settings
    exclusions: list[Exclusion]
    notes: list[Note]
    labels_fingerprint: str
    counts_fingerprint: str
    is_outdated: bool = False  # made with a model of leakage that this release no longer has


@dataclass(frozen=True)
class Results:
    """What `tl.test` makes."""

    options: Options
    tables: dict[str, dict[str, pd.DataFrame]]  # per niche test, then per tier
    inflation: dict[str, pd.DataFrame]  # per niche test
    flat: dict[str, pd.DataFrame]  # per flat test
    pvalues: Array | None = None  # (contrasts, bandwidths, rows, niches), of the panel at large as well


@dataclass(frozen=True)
class Answer:
    """What a step with a single table stores."""

    table: pd.DataFrame
    excluded: pd.DataFrame
    arguments: str  # JSON


@dataclass(frozen=True)
class Calibration:
    """One test under one null."""

    table: pd.DataFrame
    empirical_fdp: Array  # per row of the test's triplets
    arguments: str  # JSON


@dataclass(frozen=True)
class Fitted:
    """A stored fit, with the cohort that it was made from."""

    cohort: Cohort
    settings: Settings
    fit: Fit
    depth: Array  # (cells,)
    columns: Array  # (rows,): where the gene of each of the fit's rows is now


def as_json(arguments: Mapping[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=np.generic.item)
