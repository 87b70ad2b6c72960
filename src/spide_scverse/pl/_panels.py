"""Sections laid side by side on one Axes, at one scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, ScaledTranslation, Transform, blended_transform_factory
from scipy.ndimage import gaussian_filter

from spide_scverse._arrays import Array, members
from spide_scverse._data.obs import texts
from spide_scverse._data.tissue import piece_codes
from spide_scverse._messages import require_known
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, is_narrow
from spide_scverse.pl._room import LINE_HEIGHT, extent, keep_wrapped, room, text_width, when_drawn, wrap
from spide_scverse.pl._rows import Names

MAX_POINTS = 30_000
MAX_PIXELS = 400
PER_ROW = 3
GAP = 0.08
# In letter heights, across and down: the margins, title, colour bar and legend.
AROUND = (4, 10)
# Of the distance between cells, and in points.
FILLED, MAX_DIAMETER = 0.9, 9


@dataclass(frozen=True)
class Panels:
    """A panel per piece of tissue."""

    ax: Axes
    cells: list[Array]
    xy: Array  # (all cells, 2): in µm, moved into place

    @classmethod
    def of(cls, ax: Axes | None, position: Array, pieces: list[Array], titles: list[str]) -> Self:
        side = np.max([position[rows, :2].max(0) for rows in pieces], 0)
        side = side.clip(max(side.max() / 4, 1))
        pitch, xy = side + GAP * side.max(), position[:, :2].copy()
        per_row = 2 if len(pieces) == 4 else min(len(pieces), PER_ROW)
        size = pitch * (per_row, -(-len(pieces) // per_row))
        inches = size * min((3.2 + 1.5 * per_row) / size[0], (3 + 2 * size[1] / pitch[1]) / size[1])
        ax = style.axes(ax, inches[0] + 0.3, inches[1] + 1.7)

        letter = style.font().get_size()
        grid, points_per_um = _best_grid(len(pieces), pitch, room(ax), letter)
        # Text takes room in points, so rows are spaced for a panel that its neighbours have squeezed.
        points_per_um *= 0.65 if is_narrow(ax) else 1
        n_lines = max(len(wrap(title, points_per_um * pitch[0], style.font()).splitlines()) for title in titles)
        above = letter * (LINE_HEIGHT * n_lines + 0.5) / points_per_um
        pitch[1], names = side[1] + above + GAP * side.max() / 2, {}
        for number, (rows, title) in enumerate(zip(pieces, titles, strict=True)):
            corner = pitch * divmod(number, grid[0])[::-1]
            xy[rows] += corner
            names[ax.annotate(title, corner, (0, 2), "data", "offset points", va="bottom", font=style.font())] = title
        right, bottom = pitch * (grid - 1) + side
        _scale_bar(ax, min(side[0], right / 2))
        margin = 0.015 * side.max()
        ax.set(xlim=(-margin, right + margin), ylim=(bottom + margin, -above), aspect=1, anchor="N")
        ax.set_axis_off()
        when_drawn(ax, _fit_names, ax, names, side[0] + GAP * side.max() / 2, style.font(), [ax.get_ylim()])
        return cls(ax, pieces, xy)

    def draw(self, weight: Array, values: Array, width: float, asked: float | None, **colours: Any) -> ScalarMappable:
        """Cells as points whose areas follow `weight` or, where they are too many, as the mean in each pixel."""
        for rows in self.cells:
            own = rows[weight[rows] > 0]
            if len(own) > MAX_POINTS:
                n_bins = min(int((len(own) / 5) ** 0.5), MAX_PIXELS)
                total, _, edges = self._binned(own, weight * values, n_bins)
                n = self._binned(own, weight, n_bins)[0]
                mean = total / np.where(n > 0, n, np.nan)
                drawn: ScalarMappable = self.ax.pcolormesh(*edges, mean.T, rasterized=True, **colours)
            else:
                own = own[np.argsort(values[own])]
                drawn = self._points(rows, own, weight[own], width, asked, c=values[own], zorder=2, **colours)
        return drawn

    def mark(self, shown: Array, width: float, asked: float | None, **colours: Any) -> bool:
        """Cells in one colour, or a sample of very many, under those that `draw` draws. Says if there were any."""
        for rows in self.cells:
            own = rows[shown[rows]]
            own = np.random.default_rng(0).choice(own, MAX_POINTS, replace=False) if len(own) > MAX_POINTS else own
            self._points(rows, own, np.ones(1), width, asked and width * asked, zorder=0.5, **colours)
        return any(shown[rows].any() for rows in self.cells)

    def _points(
        self, piece: Array, rows: Array, area: Array, width: float, asked: float | None, **colours: Any
    ) -> PathCollection:
        """`width` is relative to the distance between the piece's cells."""
        x, y = self.xy[rows].T
        points = self.ax.scatter(x, y, s=area * (asked or 1) ** 2, linewidths=0, rasterized=True, **colours)
        if asked is None:
            spacing = (np.ptp(self.xy[piece], axis=0).prod() / len(piece)) ** 0.5
            when_drawn(self.ax, _to_scale, self.ax, points, area, FILLED * width * spacing, width)
        return points

    def shade(self, values: Array, levels: Array, shades: Sequence[str], drawn: Array) -> None:
        """Where values are above each level, under the cells. Pixels would cover that, so they get contours."""
        for rows in filter(len, (rows[np.isfinite(values[rows])] for rows in self.cells)):
            total, n, edges = self._binned(rows, values, int(np.clip(len(rows) ** 0.5, 10, MAX_PIXELS / 2)))
            total, n = gaussian_filter(total, 1), gaussian_filter(n, 1)
            mean = total / np.where(n > 0.15 * n.mean(), n, np.nan)
            x, y = ((along[1:] + along[:-1]) / 2 for along in edges)
            if drawn[rows].sum() > MAX_POINTS:
                self.ax.contour(x, y, mean.T, levels, colors=shades, linewidths=style.line(self.ax, 0.5), gid="niche")
            else:
                self.ax.contourf(x, y, mean.T, [*levels, np.inf], colors=shades, zorder=0).set_gid("niche")

    def colour_bar(self, drawn: ScalarMappable, label: str, legend: Legend) -> None:
        """Level with the scale bar, which leaves the tissue the whole width."""
        if legend is not False:
            letter, lowered = style.font().get_size(), Affine2D()
            along = blended_transform_factory(self.ax.transAxes, lowered + _from_bottom(self.ax))
            bar = self.ax.inset_axes((0.52, -1.1 * letter, 0.42, 0.7 * letter), transform=along)
            when_drawn(self.ax, _clear_of_scale_bar, self.ax, lowered, letter)
            self.ax.figure.colorbar(drawn, cax=bar, orientation="horizontal").outline.set_linewidth(0)
            bar.set_xlabel(label, size=letter, labelpad=letter / 4)
            bar.tick_params(labelsize=letter, length=letter / 3, pad=letter / 4)
            keep_wrapped(bar, bar.xaxis.label)

    def _binned(self, rows: Array, values: Array, n_bins: int) -> tuple[Array, Array, list[Array]]:
        low, side = self.xy[rows].min(0), np.ptp(self.xy[rows], axis=0)
        step = max(side.max(), 1) / n_bins
        shape = (side // step).astype(int).clip(1) + 1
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


def _best_grid(n: int, pitch: Array, panel: Array, letter: float) -> tuple[Array, float]:
    """The columns and rows that make n pieces largest, and about how many points a µm then has."""
    columns = np.arange(1, n + 1)
    grids = np.column_stack([columns, -(-n // columns)])
    free = np.maximum(panel - letter * (AROUND + grids * (0, 2)), panel / 4)
    scales = (free / (pitch * grids)).min(1)
    return grids[scales.argmax()], scales.max()


def _fit_names(ax: Axes, names: dict[Text, str], um: float, font: FontProperties, limits: list[Any], _: Any) -> None:
    """Keep each within so many µm, with room over the top row unless the user has set other limits."""
    # More room shrinks the tissue, which calls for a little more.
    for _round in range(3):
        points_per_um = extent(ax)[0] / abs(ax.viewLim.width)
        wrapped = [wrap(name, um * points_per_um, font) for name in names.values()]
        size = font.get_size() * min(1, um * points_per_um / max(1, *(text_width(name, font) for name in wrapped)))
        for label, name in zip(names, wrapped, strict=True):
            label.set(text=name, size=size)
        if ax.get_ylim() == limits[0]:
            height = size * (LINE_HEIGHT * max(len(name.splitlines()) for name in wrapped) + 0.5)
            limits[0] = ax.set_ylim(top=-min(height / points_per_um, limits[0][0]))
            ax.apply_aspect()


def _to_scale(ax: Axes, points: PathCollection, area: Array, um: float, width: float, _: Any) -> None:
    points.set_sizes(area * np.clip(um * extent(ax)[0] / abs(ax.viewLim.width), 0.7 * width, MAX_DIAMETER * width) ** 2)


def _from_bottom(ax: Axes) -> Transform:
    """Points from the lower left corner of the Axes."""
    return Affine2D().scale(1 / 72) + ax.figure.dpi_scale_trans + ScaledTranslation(0, 0, ax.transAxes)  # type: ignore[arg-type]


def _clear_of_scale_bar(ax: Axes, lowered: Affine2D, letter: float, _: Any) -> None:
    lowered.clear().translate(0, -LINE_HEIGHT * letter if extent(ax)[0] < 17 * letter else 0)


def _scale_bar(ax: Axes, width: float) -> None:
    power, y = 10 ** np.floor(np.log10(width / 2.5)), -0.75 * style.font().get_size()
    length = max(step * power for step in (1, 2, 5) if step * power <= width / 2.5)
    under = blended_transform_factory(ax.transData, _from_bottom(ax))
    look: dict[str, Any] = {
        "color": "black",
        "linewidth": style.line(ax, 1.5),
        "solid_capstyle": "butt",
        "gid": "scale bar",
    }
    ax.add_artist(Line2D([0, length], [y, y], transform=under, clip_on=False, **look))
    ax.annotate(f"{length:g} µm", (length, y), (3, 0), under, "offset points", va="center", font=style.font())
