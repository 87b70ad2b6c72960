from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_whole
from spide_scverse._data.obs import Data
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_legend
from spide_scverse.pl._room import LINE_HEIGHT, keep_apart, room, text_width, wrap
from spide_scverse.pl._rows import Names, chosen_rows

# Each has its own shape, so that they can be told apart in grey.
MARKS: dict[str, dict[str, Any]] = {
    "holds": {"marker": "o", "color": style.DOWN},
    "uncertain": {"marker": "o", "color": style.DOWN, "markerfacecolor": "none"},
    "shrinks": {"marker": "x", "color": style.UP},
    "untested": {"marker": "_", "color": "0.5"},
}
MOST_ROWS = 20
# In letter heights.
TITLE_AND_LEGEND = 4.5


@style.plot(after="tl.sensitivity")
def sensitivity(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    gene: Names = None,
    index: Names = None,
    niche: Names = None,
    n: int | None = None,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot the strongest calls by the checks, with the outcome of each.

    The title counts the calls, drawn or not, that hold in every check but the bandwidths.

    Parameters
    ----------
    gene, index, niche
        Choose among these only.
    n
        How many calls to draw; by default 20, or as many as the Axes have room for.

    Returns
    -------
    The Axes, with what `get.sensitivity(level="call")` returns.

    Examples
    --------
    >>> spide.tl.sensitivity(adata)
    >>> ax = spide.pl.sensitivity(adata, n=10)
    """
    check_whole(1, n=n)
    table = get.sensitivity(data, test=test, level="call", table_key=table_key, key=key)
    table, title = chosen_rows(table, contrast, gene=gene, index=index, niche=niche)
    if table.empty:
        return style.nothing_to_draw(ax, "There was no such call to retest")
    top, outcomes = table.head(n or MOST_ROWS), table.loc[:, "survives":].iloc[:, 1:].dropna(axis=1, how="all")
    labels, checks = [f"{row.gene} {style.describe(row)}" for row in top.itertuples()], outcomes.columns.tolist()
    takes_all = ax is None or n is not None
    ax = style.axes(ax, 2.2 + 0.35 * len(checks) + 1.2 * style.width_of(labels), 2.2 + 0.2 * max(len(top), 4))
    labels = style.row_names(ax, labels, 0.65)
    height = _name_columns(ax, checks, max(text_width(label, style.font("ytick.labelsize")) for label in labels))
    labels = labels if takes_all else labels[: _rows_that_fit(ax, labels, height)]

    shown, handles = outcomes.head(len(labels)).to_numpy(object), list[Line2D]()
    sizes: dict[str, Any] = {"markersize": style.marker(ax, 1.2, marker_size), "markeredgewidth": style.line(ax, 0.8)}
    for outcome, mark in MARKS.items():
        row, column = np.nonzero(shown == outcome)
        if len(row):
            handles += ax.plot(column, row, linestyle="none", label=outcome, **mark, **sizes)
    style.label_rows(ax, labels)
    ax.set_xlim(-0.5, len(checks) - 0.5)
    ax.spines[:].set_visible(False)
    add_legend(ax, handles, legend)
    style.set_title(ax, title, f"{table['survives'].sum():,} of {len(table):,} calls survive")
    return ax


def _name_columns(ax: Axes, checks: list[str], row_names: float) -> float:
    """Level where they fit, and otherwise slanted. Widths, and the height that is returned, are in points."""
    font = style.font("xtick.labelsize")
    ax.tick_params(axis="x", length=0, labelsize=font.get_size())
    names = [wrap(check, 7.5 * font.get_size(), font) for check in checks]
    if max(text_width(name, font) for name in names) < (0.85 * room(ax)[0] - row_names) / len(checks):
        ax.set_xticks(range(len(checks)), names)
        return LINE_HEIGHT * font.get_size() * max(name.count("\n") + 1 for name in names)
    names = [wrap(check, 12 * font.get_size(), font) for check in checks]
    ax.set_xticks(range(len(checks)), names, rotation=45, ha="right", rotation_mode="anchor")
    keep_apart(ax.xaxis)
    return 0.75 * max(text_width(name, font) for name in names)


def _rows_that_fit(ax: Axes, labels: list[str], column_names: float) -> int:
    n_lines = np.maximum.accumulate([label.count("\n") + 1 for label in labels])
    needed = np.arange(1, len(labels) + 1) * (LINE_HEIGHT * n_lines + 0.2) * style.font("ytick.labelsize").get_size()
    return max(int((needed <= room(ax)[1] - column_names - TITLE_AND_LEGEND * rcParams["font.size"]).sum()), 1)
