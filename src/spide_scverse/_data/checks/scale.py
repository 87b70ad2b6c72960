"""Checks of coordinates and bandwidths."""

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, bounds
from spide_scverse._data import limits
from spide_scverse._messages import listed

# Each is well beyond what tissue gives, and well short of what a wrong unit does.
CELL_DIAMETER_UM = 15
MAX_CELL_SPACING_UM = 20
MAX_EXTENT_OVER_BULK = 100
MAX_SIGMA_OVER_SPACING = 300
# The densest of 140 real cores has a median spacing of 5.1 µm.
MIN_CELL_SPACING_UM = 4
MIN_CELLS_FOR_CROWDING = 300
MAX_LATTICE_SPREAD = 1.1
# Real sections differ by up to 2 in their closest cells, with no gap between them. Most pixels are under 0.4 µm.
MAX_SPACING_RATIO = 2.4
MIN_STEP_BETWEEN_UNITS = 1.5
MIN_CELLS_FOR_UNITS = 100
# Spots lie further apart than this, and their distances vary less, even on arrays that were printed by hand.
MIN_SPOT_PITCH_UM, MAX_SPOT_SPREAD = 30, 1.2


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


def check_cells(quartiles: pd.DataFrame, spacing: float, sigmas: list[float]) -> None:
    """From each section's quartiles of the distance to the nearest cell, and the median of all."""
    _check_spread_out(spacing)
    if spacing > MIN_SPOT_PITCH_UM and _lattices(quartiles)["n_cells"].sum() > quartiles["n_cells"].sum() / 2:
        raise ValueError(
            f"These are spots on a lattice, {spacing:.3g} µm apart, and each holds several cells. With one label for "
            "a spot, most calls would be false. Deconvolve them, and name the weights in obsm with `proportions_key=` "
            "in place of `cluster_key`. If they are bins of one cell or less, give `um_per_unit`."
        )
    _check_same_units(quartiles)
    _check_scale(spacing, sigmas)
    _check_not_crowded(quartiles)


def check_spots(quartiles: pd.DataFrame, pitch: float, sigmas: list[float]) -> None:
    _check_spread_out(pitch)
    _check_same_units(quartiles)
    if (pitches := _lattices(quartiles)["median"]).max() > MAX_SPOT_SPREAD * pitches.min():
        raise ValueError(
            f"Spots lie {pitches.min():.3g} units apart in section {pitches.idxmin()!r}, and {pitches.max():.3g} in "
            f"{pitches.idxmax()!r}, as they do in the pixels of different scans. Convert each section to µm: Visium's "
            "spots are 100 µm apart."
        )
    if min(sigmas) < pitch / 2 or max(sigmas) > MAX_SIGMA_OVER_SPACING / 10 * pitch:
        raise ValueError(
            f"The spots are {pitch:.3g} µm apart, and a bandwidth should be one to a few times that. Leave `sigma` out "
            "or, if the coordinates are not in µm, give the size of one unit with `um_per_unit=`."
        )


def _lattices(quartiles: pd.DataFrame) -> pd.DataFrame:
    return quartiles[(quartiles["high"] < MAX_SPOT_SPREAD * quartiles["low"]) & (quartiles["n_cells"] >= 20)]


def _check_spread_out(spacing: float) -> None:
    if np.isnan(spacing):
        raise ValueError("No section has two cells at different positions. Check `library_key` and `spatial_key`.")


def _check_scale(spacing: float, sigmas: list[float]) -> None:
    """Refuse coordinates in which the bandwidths make no sense."""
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


def _check_same_units(spacing: pd.DataFrame) -> None:
    """`spacing` has each section's quartiles. The `low` one follows cell size more than density."""
    low = spacing["low"][spacing["n_cells"] >= MIN_CELLS_FOR_UNITS].dropna().sort_values()
    steps = low / low.shift()
    if steps.max() > MIN_STEP_BETWEEN_UNITS:
        wide, narrow = low[low >= low[steps.idxmax()]], low[low < low[steps.idxmax()]]
        if (ratio := wide.median() / narrow.median()) > MAX_SPACING_RATIO:
            raise ValueError(
                f"Cells lie {ratio:.2g} times as far apart in the sections {listed(sorted(wide.index))} as in "
                f"{listed(sorted(narrow.index))}, so their coordinates are in different units, such as pixels and µm. "
                "Convert all the sections to µm, or analyse the two kinds apart."
            )


def _check_not_crowded(spacing: pd.DataFrame) -> None:
    """Small bins on a lattice, as of Visium HD, lie closer than cells can. Small sections are judged together."""
    cells = spacing[spacing["high"] > MAX_LATTICE_SPREAD * spacing["low"]]
    crowded = cells["median"] < MIN_CELL_SPACING_UM
    names = cells.index[crowded & (cells["n_cells"] >= MIN_CELLS_FOR_CROWDING)]
    if cells["n_cells"][crowded].sum() > spacing["n_cells"].sum() / 2:
        names = cells.index[crowded]
    if len(names):
        raise ValueError(
            f"In the sections {listed(names)}, the median cell spacing is {cells['median'][names].median():.2g} µm, "
            "which is closer than cells can lie. Either fields of view or sections lie over each other: name the "
            "coordinates on the whole slide with `spatial_key=`, or tell the sections apart with `library_key=`. Or "
            "the coordinates are not in µm: check `um_per_unit`."
        )
