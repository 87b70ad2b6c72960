import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_share
from spide_scverse._data.obs import Data
from spide_scverse.pl import _style as style
from spide_scverse.pl._rows import chosen_rows


@style.plot(after="tl.test")
def pairs(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    fdr: float = 0.05,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot the calls of each index type and niche type, by direction.

    A triangle's area is the number of calls. Its filled part leaves out those that leakage could explain. Grey pairs
    were not tested.

    Parameters
    ----------
    test
        `"condition"`, `"pooled"` or `"composition"`. By default the first of them that there is.

    Returns
    -------
    The Axes, with what `get.results` returns.

    Examples
    --------
    >>> ax = spide.pl.pairs(adata, test="pooled")
    """
    check_share(fdr=fdr)
    table, title = chosen_rows(get.results(data, test=test, table_key=table_key, key=key), contrast)
    if not {"niche_type", "leak_suspect"} <= set(table):
        raise ValueError("This test has no pairs of types. Use test='condition', 'pooled' or 'composition'.")
    calls = table[table["qvalue"] <= fdr]
    if calls.empty:
        return style.nothing_to_draw(ax, f"No call at a false discovery rate of {fdr:g}")
    tested = table.groupby(["index_type", "niche_type"], observed=False).size().unstack() > 0
    rows, columns = tested.index.tolist(), tested.columns.tolist()
    side = float(np.clip(6 / max(tested.shape), 0.28, 0.6))
    width = max(side * len(columns), 2) + style.width_of(rows) + 2.4
    ax = style.axes(ax, width, max(side * len(rows), 1.5) + 0.75 * style.width_of(columns) + 1.2)

    edges = np.arange(len(columns) + 1) - 0.5, np.arange(len(rows) + 1) - 0.5
    ax.pcolormesh(*edges, ~tested, cmap="Greys", vmin=0, vmax=6, edgecolors="0.9", linewidth=0.5)
    _draw_triangles(ax, calls, largest_area=(0.46 * 72 * side) ** 2)
    ax.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor", fontsize="small")
    ax.set_yticks(range(len(rows)), rows, fontsize="small")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set(xlabel="Niche type", ylabel="Index type", ylim=(len(rows) - 0.5, -0.5))
    style.set_title(ax, title, f"calls at q ≤ {fdr:g}", letters=max(int(12 * side * len(columns)), 35))
    return ax


def _draw_triangles(ax: Axes, calls: pd.DataFrame, largest_area: float) -> None:
    groups = [calls["estimate"] > 0, calls["index_type"].cat.codes, calls["niche_type"].cat.codes]
    counts = (~calls["leak_suspect"]).groupby(groups).agg(["size", "sum"])
    per_call, handles = largest_area / counts["size"].max(), []

    def key(label: str, marker: str, area: float, face: str, edge: str) -> None:
        handles.append(Line2D([], [], ls="", marker=marker, ms=area**0.5, mfc=face, mec=edge, mew=0.7, label=label))

    for up, marker, colour, shift in ((True, "^", style.UP, -0.24), (False, "v", style.DOWN, 0.24)):
        own = counts[counts.index.get_level_values(0) == up]
        x, y = own.index.get_level_values(2) + shift, own.index.get_level_values(1)
        ax.scatter(x, y, per_call * own["size"], "white", marker=marker, edgecolors=colour, linewidths=0.7)
        ax.scatter(x, y, per_call * own["sum"], colour, marker=marker, linewidths=0, gid="up" if up else "down")
        key("positive" if up else "negative", marker, 50, colour, colour)
    if calls["leak_suspect"].any():
        key(style.SUSPECT, "^", 50, "white", "0.3")
    for n in np.unique(np.geomspace(1, counts["size"].max(), 3).round()):
        key(f"{n:,.0f} call{'s' * int(n > 1)}", "^", per_call * n, "0.5", "0.5")
    style.legend_beside(ax, handles=handles, labelspacing=1)
