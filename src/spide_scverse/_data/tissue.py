"""From the table to the tissue that niches are built on: typed cells in connected sections, in µm."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array, bounds, members
from spide_scverse._cells.geometry import cell_spacing, islands, touching_sections
from spide_scverse._data import limits
from spide_scverse._data.checks import scale as checks
from spide_scverse._data.checks.overlap import check_no_overlap
from spide_scverse._data.coordinates import from_obsm
from spide_scverse._data.obs import fingerprint, text, texts
from spide_scverse._data.sections import read_sections
from spide_scverse._data.weights import Typing
from spide_scverse._messages import require_known
from spide_scverse._model import Niche, Note
from spide_scverse._run.threads import largest_first

# The default bandwidths: in µm for cells, and in distances between spots.
CELL_SIGMAS, SPOT_SIGMAS = [10.0, 30.0, 50.0, 70.0], (1, 2)


@dataclass(frozen=True)
class Tissue:
    position: Array  # (cells, 3): x and y in µm from the piece's corner, and the piece; NaN for cells left out
    sigmas: list[float]
    notes: list[Note]


def piece_codes(position: Array) -> Array:
    """Each cell's piece of tissue, or -1 for a cell that was left out."""
    return np.nan_to_num(position[:, 2], nan=-1).astype(int)


def niche_fingerprint(
    adata: AnnData, typing: Typing, library_key: str | None, spatial_key: str | None, position: Array
) -> str:
    """A checksum of the cells, labels and coordinates that niches are made from."""
    original = from_obsm(adata, spatial_key).T if spatial_key else ()
    return fingerprint(*typing.columns(), read_sections(adata, library_key), *position.T, *original)


def type_niches(types: list[str], merge: Mapping[Any, Any] | None) -> list[Niche]:
    """A niche for each type, or for each merge of types."""
    target: dict[str, str] = {}
    for name, parts in (merge or {}).items():
        require_known(texts(parts) or [], types, "merge", "the cell types")
        for part in texts(parts) or []:
            if target.setdefault(part, text(name)) != text(name):
                raise ValueError(f"`merge` puts {part!r} in both {target[part]!r} and {text(name)!r}. Choose one.")
    if clashes := [name for name in target.values() if name in types and name not in target]:
        raise ValueError(f"`merge` reuses the name of the cell type {clashes[0]!r}. Add it to that merge, or rename.")
    counted: dict[str, list[str]] = {}
    for name in types:
        counted.setdefault(target.get(name, name), []).append(name)
    limits.NICHES.check(len(counted), "This analysis")
    return [Niche(name, parts) for name, parts in counted.items()]


def read_tissue(
    adata: AnnData, positions: Array, section: pd.Categorical, typing: Typing, sigmas: list[float] | None, n_jobs: int
) -> Tissue:
    """Check positions (in µm), split each section into its islands, and choose any bandwidths that were not given."""
    code, are_spots = np.where(typing.code >= 0, section.codes, -1), typing.weights is not None
    sections = {name: rows for name, rows in zip(section.categories, members(code), strict=False) if len(rows)}
    checks.check_positions(positions, sections, min(sigmas or CELL_SIGMAS))
    xy = positions[:, :2]
    check_no_overlap(adata, xy, code, None if are_spots else typing.code)

    position = np.full((len(xy), 3), np.nan)

    def survey(rows: Array) -> tuple[Array, list[Array]]:
        spacing = cell_spacing(xy[rows])
        pieces = [rows[piece] for piece in members(islands(xy[rows], spacing[1]))]
        for piece in pieces:
            # Rounding keeps a cell in its tile wherever the origin lies.
            position[piece, :2] = (xy[piece] - bounds(xy[piece])[0]).round(6)
        return spacing, pieces

    spacings, split_up = zip(*largest_first(survey, list(sections.values()), n_jobs), strict=True)
    quartiles = pd.DataFrame(spacings, list(sections), ["low", "median", "high"])
    quartiles["n_cells"] = [len(rows) for rows in sections.values()]
    spacing = float(quartiles["median"].repeat(quartiles["n_cells"]).median())
    if are_spots:
        sigmas = sigmas or [float(f"{pitches * spacing:.2g}") for pitches in SPOT_SIGMAS]
        checks.check_spots(quartiles, spacing, sigmas)
    else:
        sigmas = sigmas or CELL_SIGMAS
        checks.check_cells(quartiles, spacing, sigmas)

    for number, piece in enumerate(chain(*split_up)):
        position[piece, 2] = number

    notes = []
    if split := [name for name, pieces in zip(sections, split_up, strict=True) if len(pieces) > 1]:
        notes.append(Note("islands", split))
    if (touching := touching_sections(xy, list(sections.values()), spacing)).any():
        notes.append(Note("touching", np.array(list(sections))[touching].tolist()))
    return Tissue(position, sigmas, notes)
