from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from spide_scverse import get
from spide_scverse._data.table import Data

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARKERS = "osD^vPX"


def lambda_by_celltype(
    data: Data,
    *,
    test: str | None = None,
    ax: "Axes | None" = None,
    table_key: str | None = None,
    key: str = "spide",
) -> "Axes":
    """Plot λ for each index type and bandwidth against 1, with the patients and cells behind each type.

    After `tl.calibrate`, the null's range lies behind each point. A point beyond it is signal; a range away from 1 is a
    test not to trust.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.test` has run.
    test
        `"condition"` or `"pooled"`. By default the condition test, or the pooled test where there is no condition.
    ax
        The Axes to draw on; by default, those of a new figure.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    The Axes, with what `get.lambda_by_celltype` returns.

    Examples
    --------
    >>> ax = spide.pl.lambda_by_celltype(adata)
    """
    from matplotlib import pyplot

    table = get.lambda_by_celltype(data, test=test, table_key=table_key, key=key)
    types = table.drop_duplicates("index_type").sort_values(["n_samples_min_cells", "n_cells"], ascending=False)
    names, contrasts = types["index_type"].tolist(), table["contrast"].unique().tolist()
    if ax is None:
        n_series = len(table) / max(len(names), 1)
        width = 5.6 + 0.075 * max(map(len, names), default=0)
        height = 1.9 + 0.1 * n_series + len(names) * (0.16 + 0.06 * n_series)
        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]

    ax.axvline(1, color="0.3", linewidth=1, zorder=1)
    if table["lambda"].isna().all():
        ax.text(0.5, 0.5, "No triplet was tested", transform=ax.transAxes, ha="center", backgroundcolor="white")
    else:
        _draw_points(ax, table, names, contrasts)
    known = table.filter(["lambda", "null_low", "null_high"]).melt()["value"].dropna().to_numpy()
    ax.set_xlim(min(0.5, known.min(initial=1) - 0.1), max(1.5, known.max(initial=1) * 1.05))
    ax.set_xlabel("Inflation factor λ")
    _label_rows(ax, types)
    title = "Pooled test" if contrasts == ["pooled"] else "Condition test"
    if len(contrasts) == 1 and contrasts != ["pooled"]:
        title = fill(f"{title}: {contrasts[0]}", 55)
    ax.set_title(title, parse_math=False)
    return ax


def _draw_points(ax: "Axes", table: pd.DataFrame, names: list[str], contrasts: list[str]) -> None:
    from matplotlib import colormaps

    sigmas, series = sorted(set(table["sigma"])), table.groupby(["contrast", "sigma"], observed=True)
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(sigmas)))
    y = np.array([names.index(name) for name in table["index_type"]]) + 0.8 * (
        (series.ngroup() + 0.5) / series.ngroups - 0.5
    )
    for (contrast, sigma), part in series:
        ax.scatter(
            part["lambda"],
            y[part.index],
            s=20,
            color=colours[sigmas.index(sigma)],
            marker=MARKERS[contrasts.index(contrast) % len(MARKERS)],
            label=f"σ = {sigma:g} µm" + (f", {contrast}" if len(contrasts) > 1 else ""),
            zorder=2,
        )
    if "null" in table:
        label = f"range under the {table['null'].dropna().iloc[0]} null"
        ax.hlines(y, table["null_low"], table["null_high"], color="0.75", linewidth=3, label=label, zorder=0.5)
    legend = ax.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4.5,
        ncols=2 if len(contrasts) > 1 else 3,
        frameon=False,
        fontsize="small",
        columnspacing=1,
    )
    for entry in legend.get_texts():
        entry.set_parse_math(False)


def _label_rows(ax: "Axes", types: pd.DataFrame) -> None:
    rows = range(len(types))
    for row in rows[::2]:
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
    ax.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    ax.set_yticks(rows, types["index_type"].tolist(), parse_math=False)
    behind = ax.secondary_yaxis("right")
    labels = [
        f"{row.n_samples_min_cells} of {row.n_samples} samples, {row.n_cells:,} cells" for row in types.itertuples()
    ]
    behind.set_ticks(rows, labels, fontsize="small", color="0.3")
    for axes in (ax, behind):
        axes.tick_params(axis="y", length=0)
