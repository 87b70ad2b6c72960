from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_share, check_whole
from spide_scverse._data.obs import Data
from spide_scverse.pl import _style as style
from spide_scverse.pl._labels import label_points
from spide_scverse.pl._rows import Names, chosen_rows

RESOLUTION = 400
POINTS_AVOIDED = 500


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
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot each row's p-value against its effect. Calls that leakage could explain are hollow.

    Parameters
    ----------
    data
        An AnnData or a SpatialData with results.
    test
        Any test of `get.results` but `"gene_sets"`.
    index, niche
        The types to draw; all by default.
    n_labels
        How many of the strongest calls to name, as far as there is room.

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
    ax = style.axes(ax, 6, 4.8)
    points = np.column_stack([table.get("estimate_per_sd", table["estimate"]) / np.log(2), -np.log10(table["pvalue"])])
    called = (table["qvalue"] <= fdr).to_numpy()
    suspect = table.get("leak_suspect", pd.Series(False, table.index)).to_numpy()

    # Points that would hide each other are drawn once.
    pixels = pd.DataFrame((points * RESOLUTION / np.ptp(points, axis=0).clip(1e-9)).round())
    x, y, visible = points[:, 0], points[:, 1], ~called & ~pixels.duplicated()
    ax.scatter(x[visible], y[visible], s=6, color="0.75", linewidths=0, rasterized=True)
    colour = np.where(x > 0, style.UP, style.DOWN)
    for rows, label, face in ((called & ~suspect, f"q ≤ {fdr:g}", None), (called & suspect, style.SUSPECT, "white")):
        if rows.any():
            ax.scatter(
                x[rows], y[rows], s=16, c=face or colour[rows], edgecolors=colour[rows], linewidths=0.8, gid=label
            )
            ax.scatter([], [], s=16, c=face or "0.3", edgecolors="0.3", label=f"{label} ({rows.sum():,})")
    widest, highest = np.abs(points).max(0).clip(1e-3) * (1.35, 1.12)
    ax.axvline(0, color="0.85", linewidth=0.8, zorder=0)
    across = " per SD of the niche" * ("niche_type" in table)
    ax.set(xlabel=f"log₂ fold change{across}", ylabel="−log₁₀ p", xlim=(-widest, widest), ylim=(0, highest))

    shared = [name for name in table.columns.intersection(["index_type", "niche_type"]) if table[name].nunique() == 1]
    style.set_title(
        ax, title, style.describe(table[shared].iloc[0]).strip(), "" if called.any() else f"no call at q ≤ {fdr:g}"
    )
    if called.any():
        style.legend_below(ax, 4, ncols=2)
        named = table[called].drop(columns=shared).head(n_labels)
        lines = (f"{row.gene}\n{style.describe(row, chr(10))}".splitlines() for row in named.itertuples())
        labels = ["\n".join(fill(line, 28) for line in own if line) for own in lines]
        bulk = points[~called][:: max((~called).sum() // POINTS_AVOIDED, 1)]
        label_points(ax, points[called][:n_labels], labels, np.vstack([points[called][:POINTS_AVOIDED], bulk]))
    return ax
