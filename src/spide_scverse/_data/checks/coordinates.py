"""Checks of coordinates and bandwidths."""

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array, bounds
from spide_scverse._data import limits
from spide_scverse._data.messages import listed
from spide_scverse._data.table import labels

CELL_DIAMETER_UM = 15
MAX_CELL_SPACING_UM = 20
MAX_EXTENT_OVER_BULK = 100
MAX_SIGMA_OVER_SPACING = 300
# Where the readers of spatialdata-io and squidpy put CosMx's coordinates on the whole slide.
GLOBAL_KEYS = ("global", "spatial_fov")


def check_finite(positions: Array) -> None:
    if n_missing := (~np.isfinite(positions).all(1)).sum():
        raise ValueError(
            f"{n_missing} cells have NaN or infinite coordinates. Remove them, or fill the coordinates in."
        )


def check_no_strays(xy: Array, section: str) -> None:
    extent, bulk = np.ptp(xy, axis=0).max(), np.ptp(np.quantile(xy, (0.01, 0.99), 0, method="nearest"), axis=0).max()
    if extent > MAX_EXTENT_OVER_BULK * bulk:
        raise ValueError(
            f"Section {section!r} spans {extent:.3g} units, but 98% of its cells lie within {bulk:.3g}. Remove the "
            "cells with stray coordinates."
        )


def check_positions(positions: Array, sections: dict[str, Array], smallest_sigma: float) -> None:
    if not sections:
        raise ValueError("No cell has both a type and a section. Check `cluster_key` and `library_key`.")
    check_finite(positions.take(np.concatenate(list(sections.values())), 0))
    for name, rows in sections.items():
        extent = np.ptp(bounds(positions.take(rows, 0)), axis=0)
        limits.EXTENT.check(extent[:2].max() / smallest_sigma, f"At sigma={smallest_sigma:g}, section {name!r}")
        if extent[2:].sum() > CELL_DIAMETER_UM:
            raise ValueError(
                f"The third coordinate varies by {extent[2]:.3g} µm within section {name!r}, which is over a cell. "
                "Niches are two-dimensional: give each plane its own `library_key` label, or drop the third column if "
                "it is only the tilt of one section."
            )


def check_scale(spacing: float, sigmas: list[float]) -> None:
    """Refuse coordinates in which the bandwidths make no sense."""
    if np.isnan(spacing):
        raise ValueError("No section has two cells at different positions. Check `library_key` and `spatial_key`.")
    too_narrow = min(sigmas) < (spacing if spacing > MAX_CELL_SPACING_UM else spacing / 2)
    if too_narrow or max(sigmas) > MAX_SIGMA_OVER_SPACING * spacing:
        # Among random points, the median distance to the nearest is √(ln 2 / (π density)).
        neighbours = ", ".join(f"{4 * np.log(2) * (sigma / spacing) ** 2:.2g} at sigma={sigma:g}" for sigma in sigmas)
        raise ValueError(
            f"The median cell spacing is {spacing:.3g} µm, where tissue has 5 to 15, so the neighbours within two "
            f"bandwidths would number about {neighbours}. If the coordinates are in "
            f"{'pixels' if too_narrow else 'mm'}, give the size of one unit with `um_per_unit=`; "
            f"otherwise choose a {'larger' if too_narrow else 'smaller'} `sigma`."
        )


def check_fields_of_view(adata: AnnData, xy: Array, section: Array) -> None:
    """Refuse fields of view that lie over each other within a section."""
    for name in (name for name in adata.obs.columns if str(name).lower() == "fov"):
        cells = pd.DataFrame(xy).assign(section=section, fov=labels(adata, name, "fov").codes)[section >= 0]
        area = _box_areas(cells, ["section", "fov"]).groupby("section").sum()
        if (area > 1.5 * _box_areas(cells, ["section"])).any():
            found = [key for key in GLOBAL_KEYS if key in adata.obsm]
            fix = f"spatial_key={found[0]!r}" if found else f"`spatial_key=` (obsm has {listed(adata.obsm)})"
            raise ValueError(
                f"The fields of view in obs[{name!r}] lie over each other within a section, so these coordinates are "
                f"local to each. Name the coordinates on the whole slide with {fix}, or tell slides apart with "
                "`library_key=`."
            )


def _box_areas(cells: pd.DataFrame, by: list[str]) -> pd.Series:
    grouped = cells.groupby(by)[[0, 1]]
    return (grouped.max() - grouped.min()).prod(axis=1)
