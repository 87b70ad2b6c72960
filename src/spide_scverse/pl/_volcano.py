from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_share, check_whole
from spide_scverse._data.obs import Data
from spide_scverse._messages import require_known
from spide_scverse.pl import _style as style
from spide_scverse.pl._labels import label_points
from spide_scverse.pl._legend import Legend, add_legend, is_narrow
from spide_scverse.pl._room import room, wrap
from spide_scverse.pl._rows import Names, chosen_rows

RESOLUTION = 400
POINTS_AVOIDED = 500
# What each column is, and what it is per where there is a niche.
EFFECTS = {
    "log2fc": ("log₂ fold change", ", 10th to 90th percentile of the niche"),
    "estimate_per_sd": ("Natural-log fold change", " per SD of the niche"),
    "estimate": ("Natural-log fold change", " per unit of the niche"),
}


@style.plot(after="tl.test")
def volcano(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    index: Names = None,
    niche: Names = None,
    fdr: float = 0.05,
    n_labels: int = 10,
    x: str = "log2fc",
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot each row's p-value against its effect. Calls that leakage could explain are hollow, and never named.

    Parameters
    ----------
    data
        An AnnData or a SpatialData with results.
    test
        Any test of `get.results` but `"gene_sets"`.
    index, niche
        The types to draw; all by default.
    n_labels
        How many of the strongest calls to name, as far as there is room. A narrow panel leaves out their types.
    x
        The column of the table on the horizontal axis: `"log2fc"`, `"estimate_per_sd"` or `"estimate"`.

    Returns
    -------
    The Axes, with what `get.results` returns.

    Examples
    --------
    >>> ax = spide.pl.volcano(adata, index="T cell")
    """
    check_share(fdr=fdr)
    check_whole(0, n_labels=n_labels)
    if test == "gene_sets":
        raise ValueError("Gene sets have no fold change. Use `pl.gene_sets`.")
    table = get.results(data, test=test, table_key=table_key, key=key)
    table, title = chosen_rows(table, contrast, index=index, niche=niche)
    if table.empty:
        return style.nothing_to_draw(ax, "Nothing was tested")
    require_known([x], [name for name in EFFECTS if name in table], "x", "this test's effects")
    ax = style.axes(ax, 6, 4.8)
    points = np.column_stack([table[x], -np.log10(table["pvalue"])])
    called = (table["qvalue"] <= fdr).to_numpy()
    suspect = table.get("leak_suspect", pd.Series(False, table.index)).to_numpy()

    # A few noisy rows would otherwise squeeze the rest into a line.
    effect = np.abs(points[:, 0])
    widest = 1.35 * max(min(effect.max(), 2 * np.quantile(effect, 0.99)), effect[called].max(initial=1e-3))
    beyond, points[:, 0] = effect > widest, points[:, 0].clip(-widest, widest)
    # Points that would hide each other are drawn once.
    pixels = pd.DataFrame((points * RESOLUTION / np.ptp(points, axis=0).clip(1e-9)).round())
    size, edge, handles = style.marker(ax, 0.6, marker_size), style.line(ax, 0.5), []
    grey = ~called & ~beyond & ~pixels.duplicated()
    ax.scatter(points[grey, 0], points[grey, 1], s=(0.7 * size) ** 2, c="0.75", linewidths=0, rasterized=True)
    colour = np.where(table["estimate"] > 0, style.UP, style.DOWN)
    for rows, label, face in ((called & ~suspect, f"q ≤ {fdr:g}", None), (called & suspect, style.SUSPECT, "none")):
        if rows.any():
            look: dict[str, Any] = {"facecolors": face or colour[rows], "edgecolors": colour[rows], "linewidths": edge}
            ax.scatter(
                points[rows, 0], points[rows, 1], s=size**2, gid=label, rasterized=rows.sum() > POINTS_AVOIDED, **look
            )
            handles.append(style.symbol(f"{label} ({rows.sum():,})", size, face or "0.3", mec="0.3", mew=edge))
    if beyond.any():
        look = {"marker": "D", "ms": 0.8 * size, "mew": 0, "color": "0.6", "ls": "", "clip_on": False}
        handles += ax.plot(*points[beyond].T, label=f"off the scale ({beyond.sum():,})", **look)
    highest = 1.15 * max(points[:, 1].max(), 1e-3)
    ax.axvline(0, color="0.85", linewidth=edge, zorder=0)
    ax.set(xlabel=_effect(x, table), ylabel="−log₁₀ p", xlim=(-widest, widest), ylim=(0, highest))

    shared = [name for name in table.columns.intersection(["index_type", "niche_type"]) if table[name].nunique() == 1]
    style.set_title(
        ax, title, style.describe(table[shared].iloc[0]).strip(), "" if called.any() else f"no call at q ≤ {fdr:g}"
    )
    add_legend(ax, handles, legend, beside=False)
    named = np.flatnonzero(called & ~suspect)[:n_labels]
    rows_named = (
        table.iloc[named][["gene"]] if is_narrow(ax) and "gene" in table else table.iloc[named].drop(columns=shared)
    )
    labels = [_name(row, 0.4 * room(ax)[0]) for _, row in rows_named.iterrows()]
    bulk = points[~called][:: max((~called).sum() // POINTS_AVOIDED, 1)]
    label_points(ax, points[named], labels, np.vstack([points[called][:POINTS_AVOIDED], bulk]))
    return ax


def _effect(column: str, table: pd.DataFrame) -> str:
    if "gene" not in table:
        return "log₂ fold change in neighbours" if column == "log2fc" else "Change in observed over expected neighbours"
    what, across = EFFECTS[column]
    return what + across * ("niche_type" in table)


def _name(row: pd.Series, width: float) -> str:
    lines = f"{row.get('gene', '')}\n{style.describe(row, '\n')}".splitlines()
    return wrap("\n".join(filter(None, lines)).removeprefix("in " * ("gene" not in row)), width, style.font())
