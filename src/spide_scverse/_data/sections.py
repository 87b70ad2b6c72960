"""Sections, the spatial blocks that they can be cut into, and the mark that tells those from patients."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array, members
from spide_scverse._cells.clusters import spatial_clusters
from spide_scverse._data import limits
from spide_scverse._data.checks.overlap import check_no_overlap
from spide_scverse._data.checks.scale import check_finite, check_no_strays
from spide_scverse._data.obs import identifiers

MARK = "spatial_blocks"
ONE_SECTION = pd.Index(["the section"])


def read_sections(adata: AnnData, library_key: str | None) -> pd.Categorical:
    if library_key is None:
        return pd.Categorical.from_codes(np.zeros(adata.n_obs, int), ONE_SECTION)
    section = identifiers(adata, library_key, "library_key")
    limits.SECTIONS.check(len(section.categories), f"obs[{library_key!r}]")
    return section


def cut_spatial_blocks(
    adata: AnnData, xy: Array, section: pd.Categorical, n_blocks: int, rng: np.random.Generator
) -> Array:
    """Each cell's block, in ascending order of section, or -1 for a cell with no section."""
    code = section.codes.astype(int)
    limits.SPATIAL_BLOCKS.check(n_blocks * len(section.categories), "This table")
    check_finite(xy[code >= 0])
    for name, rows in zip(section.categories, members(code), strict=True):
        check_no_strays(xy[rows], name)
    check_no_overlap(adata, xy, code)
    return spatial_clusters(rng, xy, code, n_blocks)


def are_spatial_blocks(adata: AnnData, name: str) -> bool:
    return isinstance(adata.uns.get(name), Mapping) and MARK in adata.uns[name]
