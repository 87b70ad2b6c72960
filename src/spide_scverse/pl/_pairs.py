from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D

from spide_scverse import get
from spide_scverse._arrays import Array
from spide_scverse._data.checks.arguments import check_share
from spide_scverse._data.obs import Data
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_colour_bar, add_legend
from spide_scverse.pl._room import extent, keep_apart, room, when_drawn
from spide_scverse.pl._rows import Names, chosen_rows

PAIR = ["index_type", "niche_type"]
UNTESTED = "0.87"


@style.plot(after="tl.test")
def pairs(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    index: Names = None,
    niche: Names = None,
    fdr: float = 0.05,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot the calls of each index type and niche type, by direction.

    A triangle's area is the number of calls. Its filled part leaves out those that leakage could explain. Grey pairs
    were not tested. For `test="proximity"`, a pair has the colour of its `log2fc`, and a dot if it is a call.

    Parameters
    ----------
    test
        `"condition"`, `"pooled"`, `"composition"` or `"proximity"`. By default the first of them that there is.
    index, niche
        The types to draw; all by default.

    Returns
    -------
    The Axes, with what `get.results` returns.

    Examples
    --------
    >>> ax = spide.pl.pairs(adata, test="pooled")
    """
    check_share(fdr=fdr)
    table = get.results(data, test=test, table_key=table_key, key=key)
    if "niche_type" not in table or "gene_set" in table:
        raise ValueError(
            "This test has no pairs of types. Use test='condition', 'pooled', 'composition' or 'proximity'."
        )
    table, title = chosen_rows(table, contrast, index=index, niche=niche)
    asked = [column for column, names in zip(PAIR, (index, niche), strict=True) if names is not None]
    table = table.assign(**{column: table[column].cat.remove_unused_categories() for column in asked})
    calls, of_genes = table[table["qvalue"] <= fdr], "gene" in table
    if table.empty or (calls.empty and of_genes):
        return style.nothing_to_draw(ax, f"No call at a false discovery rate of {fdr:g}")
    tested = table.groupby(PAIR, observed=False).size().unstack() > 0
    ax = _grid(ax, tested)
    if of_genes:
        _draw_counts(ax, calls, marker_size, legend)
        style.set_title(ax, title, f"calls at q ≤ {fdr:g}")
    else:
        _draw_proximity(ax, table, fdr, marker_size, legend)
        style.set_title(
            ax, "Proximity, against chance" if (table["contrast"] == "pooled").all() else f"Proximity, {title}"
        )
    return ax


def _grid(ax: Axes | None, tested: pd.DataFrame) -> Axes:
    rows, columns = tested.index.tolist(), tested.columns.tolist()
    side = float(np.clip(6 / max(tested.shape), 0.28, 0.6))
    width = max(side * len(columns), 2) + style.width_of(rows) + 2.4
    ax = style.axes(ax, width, max(side * len(rows), 1.5) + 0.75 * style.width_of(columns) + 1.2)
    lines: dict[str, Any] = {"edgecolors": "0.9", "linewidth": style.line(ax, 0.3)}
    ax.pcolormesh(*_edges(tested), ~tested, cmap=ListedColormap(["white", UNTESTED]), vmin=0, vmax=1, **lines)
    ax.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
    if 0.6 * room(ax)[0] / len(columns) < 1.7 * style.font("xtick.labelsize").get_size():
        ax.set_xticks(range(len(columns)), columns, rotation=90, va="center")
    ax.tick_params(axis="x", length=0, labelsize=rcParams["xtick.labelsize"])
    keep_apart(ax.xaxis)
    style.name_rows(ax, style.row_names(ax, rows))
    ax.spines[:].set_visible(False)
    ax.set(xlabel="Niche type", ylabel="Index type")
    return ax


def _edges(grid: pd.DataFrame) -> list[Array]:
    return [np.arange(n + 1) - 0.5 for n in grid.shape[::-1]]


def _draw_counts(ax: Axes, calls: pd.DataFrame, marker_size: float | None, legend: Legend) -> None:
    groups = [calls["estimate"] > 0, calls["index_type"].cat.codes, calls["niche_type"].cat.codes]
    counts = (~calls["leak_suspect"]).groupby(groups).agg(["size", "sum"])
    most, size, edge = counts["size"].max(), style.marker(ax, 1), style.line(ax, 0.4)
    handles, areas = [], list[tuple[PathCollection | Line2D, Array]]()
    for up, marker, colour, shift in ((True, "^", style.UP, -0.21), (False, "v", style.DOWN, 0.21)):
        own = counts[counts.index.get_level_values(0) == up] / most
        x, y = own.index.get_level_values(2) + shift, own.index.get_level_values(1)
        outline = ax.scatter(x, y, own["size"], "white", marker=marker, edgecolors=colour, linewidths=edge)
        filled = ax.scatter(x, y, own["sum"], colour, marker=marker, linewidths=0, gid="up" if up else "down")
        areas += [(outline, own["size"].to_numpy()), (filled, own["sum"].to_numpy())]
        handles.append(style.symbol("positive" if up else "negative", size, colour, marker))
    if calls["leak_suspect"].any():
        handles.append(style.symbol(style.SUSPECT, size, "white", "^", mec="0.3", mew=edge))
    steps = np.unique([1, most])
    handles += [style.symbol(f"{n:,} call{'s' * int(n > 1)}", size, "0.5", "^", mec="0.5", mew=edge) for n in steps]
    if drawn := add_legend(ax, handles, legend, handlelength=2, handleheight=1.4):
        areas += zip(drawn.get_lines()[-len(steps) :], steps / most, strict=False)
    when_drawn(ax, _fit_squares, ax, areas, (0.5, 0.8), marker_size, 2 * style.font().get_size())


def _draw_proximity(ax: Axes, table: pd.DataFrame, fdr: float, marker_size: float | None, legend: Legend) -> None:
    # Two types that never meet would otherwise leave no colour for the rest.
    change, limit = (
        table.groupby(PAIR, observed=False)["log2fc"].first().unstack(),
        table["log2fc"].abs().quantile(0.95),
    )
    mesh = ax.pcolormesh(*_edges(change), change, cmap="RdBu_r", vmin=-limit, vmax=limit, gid="log2fc")
    calls = table[table["qvalue"] <= fdr]
    colours = np.where(calls["log2fc"].abs() > 0.6 * limit, "white", "black").tolist()
    dots = ax.scatter(
        calls["niche_type"].cat.codes, calls["index_type"].cat.codes, c=colours, linewidths=0, gid="calls"
    )
    when_drawn(ax, _fit_squares, ax, [(dots, np.ones(1))], (0.4, 0.4), marker_size, style.marker(ax, 0.8))
    add_colour_bar(ax, mesh, "log₂ fold change in neighbours", legend, extend="both")
    add_legend(
        ax, [style.symbol(f"q ≤ {fdr:g} ({len(calls):,})", style.marker(ax, 0.7), "black")], legend, beside=False
    )


def _fit_squares(
    ax: Axes,
    areas: list[tuple[PathCollection | Line2D, Array]],
    share: tuple[float, float],
    asked: float | None,
    most: float,
    _: Any,
) -> None:
    """Markers have these areas, relative to one that takes a share of a square's width and height."""
    largest = asked or min(most, *(extent(ax) / np.abs(ax.viewLim.size) * share))
    for markers, area in areas:
        if isinstance(markers, Line2D):
            markers.set_markersize(largest * float(area) ** 0.5)
        else:
            markers.set_sizes(largest**2 * area)
