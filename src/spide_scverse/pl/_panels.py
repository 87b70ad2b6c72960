"""Sections laid side by side on one Axes, at one scale."""

from dataclasses import dataclass
from textwrap import fill
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from scipy.ndimage import gaussian_filter

from spide_scverse._arrays import Array, members
from spide_scverse._data.obs import texts
from spide_scverse._data.tissue import piece_codes
from spide_scverse._messages import require_known
from spide_scverse.pl import _style as style
from spide_scverse.pl._rows import Names

MAX_POINTS = 30_000
MAX_PIXELS = 400
PER_ROW = 3
GAP = 0.08
TITLE_ROOM = 0.2


@dataclass(frozen=True)
class Panels:
    """A panel per piece of tissue."""

    ax: Axes
    cells: list[Array]
    xy: Array  # (all cells, 2): in µm, moved into place
    inches_per_um: float

    @classmethod
    def of(cls, ax: Axes | None, position: Array, pieces: list[Array], titles: list[str]) -> Self:
        per_row = 2 if len(pieces) == 4 else min(len(pieces), PER_ROW)
        extent = np.max([position[rows, :2].max(0) for rows in pieces], 0)
        extent = extent.clip(max(extent.max() / 4, 1))
        pitch, xy = extent + extent.max() * np.array([GAP, TITLE_ROOM]), position[:, :2].copy()
        size = pitch * (per_row, -(-len(pieces) // per_row))
        inches_per_um = min((3.2 + 1.5 * per_row) / size[0], (3 + 2 * size[1] / pitch[1]) / size[1])
        ax = style.axes(ax, inches_per_um * size[0] + 1.3, inches_per_um * size[1] + 1)
        for number, (rows, title) in enumerate(zip(pieces, titles, strict=True)):
            corner = pitch * divmod(number, per_row)[::-1]
            xy[rows] += corner
            letters = max(int(inches_per_um * pitch[0] / style.INCHES_PER_LETTER), 12)
            ax.annotate(fill(title, letters), corner, (0, 4), textcoords="offset points", va="bottom", size="small")
        bottom = size[1] - extent.max() * TITLE_ROOM
        _scale_bar(ax, extent[0], bottom + 0.04 * extent.max())
        ax.set(xlim=(-0.02 * extent[0], size[0]), ylim=(bottom + 0.08 * extent.max(), -0.12 * extent.max()), aspect=1)
        ax.set_axis_off()
        return cls(ax, pieces, xy, inches_per_um)

    def draw(self, shown: Array, values: Array, size: float = 1, **colours: Any) -> ScalarMappable:
        """The cells in a mask as points or, where they are too many to tell apart, as the mean in each pixel."""
        for rows in self.cells:
            own = rows[shown[rows]]
            if len(own) > MAX_POINTS:
                total, n, edges = self._binned(own, values, min(int((len(own) / 5) ** 0.5), MAX_PIXELS))
                mean = total / np.where(n > 0, n, np.nan)
                drawn: ScalarMappable = self.ax.pcolormesh(*edges, mean.T, rasterized=True, **colours)
            else:
                area = np.ptp(self.xy[rows], axis=0).prod() * (72 * self.inches_per_um) ** 2 / len(rows)
                own = own[np.argsort(values[own])]
                size_of = np.clip(size * area, 0.3, 25)
                drawn = self.ax.scatter(
                    self.xy[own, 0], self.xy[own, 1], size_of, values[own], linewidths=0, rasterized=True, **colours
                )
        return drawn

    def contours(self, values: Array, levels: Array, widths: Array, colour: str) -> None:
        for rows in filter(len, (rows[np.isfinite(values[rows])] for rows in self.cells)):
            total, n, edges = self._binned(rows, values, int(np.clip(len(rows) ** 0.5, 10, MAX_PIXELS / 2)))
            total, n = gaussian_filter(total, 1), gaussian_filter(n, 1)
            mean = total / np.where(n > 0.15 * n.mean(), n, np.nan)
            x, y = ((along[1:] + along[:-1]) / 2 for along in edges)
            self.ax.contour(x, y, mean.T, levels, colors=colour, linewidths=widths, zorder=3)

    def colour_bar(self, drawn: ScalarMappable, label: str) -> None:
        bar = self.ax.figure.colorbar(drawn, cax=self.ax.inset_axes((1, 0.2, 0.025, 0.6)))
        bar.set_label(fill(label, 32), size="small")
        bar.ax.tick_params(labelsize="small")

    def _binned(self, rows: Array, values: Array, n_bins: int) -> tuple[Array, Array, list[Array]]:
        low, extent = self.xy[rows].min(0), np.ptp(self.xy[rows], axis=0)
        step = max(extent.max(), 1) / n_bins
        shape = (extent // step).astype(int).clip(1) + 1
        pixel = np.ravel_multi_index(tuple(((self.xy[rows] - low) // step).astype(int).T), shape)
        total, n = (
            np.bincount(pixel, weights, shape.prod()).reshape(shape) for weights in (values[rows], np.ones(len(rows)))
        )
        return total, n, [start + step * np.arange(count + 1) for start, count in zip(low, shape, strict=True)]


def pieces_of(position: Array, section: pd.Categorical, names: Names) -> pd.DataFrame:
    """The `cells` and the `section` of each piece of tissue in the named sections, or in all."""
    cells = members(piece_codes(position))
    pieces = pd.DataFrame({"cells": pd.Series(cells, dtype=object), "section": [section[rows[0]] for rows in cells]})
    if names is None:
        return pieces
    require_known(texts(names) or [""], pieces["section"], "sections", "the sections")
    return pieces.set_index("section").loc[texts(names) or []].reset_index()


def _scale_bar(ax: Axes, width: float, y: float) -> None:
    power = 10 ** np.floor(np.log10(width / 3))
    length = max(step * power for step in (1, 2, 5) if step * power <= width / 3)
    ax.plot([0, length], [y, y], color="black", linewidth=2.5, solid_capstyle="butt", gid="scale bar")
    ax.annotate(f"{length:g} µm", (length, y), (4, 0), textcoords="offset points", va="center", size="small")
