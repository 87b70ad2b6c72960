import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from spide_scverse import get
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse.pl import _style as style
from spide_scverse.pl._arms import colour_by_arm
from spide_scverse.pl._legend import Legend
from spide_scverse.pl._room import room

MAX_ROWS = 60


@style.plot(after="tl.fit", reads_counts=True)
def slopes(
    data: Data,
    *,
    gene: str,
    index: str,
    niche: str,
    sigma: float | None = None,
    layer: str | None = None,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot each patient's own slope for one triplet, with its 95% interval.

    Returns
    -------
    The Axes, with what `get.slopes` returns. The patients are named if there is room for all.

    Examples
    --------
    >>> ax = spide.pl.slopes(adata, gene="gene_0", index="T cell", niche="Tumour")
    """
    adata = resolve_table(data, table_key)
    units = get.slopes(adata, gene=gene, index=index, niche=niche, sigma=sigma, layer=layer, key=key)
    units = units.dropna(subset="slope").sort_values("slope")
    if units.empty:
        return style.nothing_to_draw(ax, style.does_not_vary(store.read_niche_info(adata, key), index, niche))
    ax = style.axes(ax, 5.6 + style.width_of(units["sample"].tolist()), 1.5 + 0.17 * np.clip(len(units), 6, MAX_ROWS))
    units = colour_by_arm(ax, adata, key, units, legend)
    y, half_width, pitch = np.arange(len(units)), ndtri(0.975) * units["se"], 0.65 * room(ax)[1] / len(units)
    low, high = units["slope"] - half_width, units["slope"] + half_width
    ax.hlines(y, low, high, units["colour"].tolist(), units["line"].tolist(), lw=min(style.line(ax, 0.8), pitch / 3))
    size = marker_size or min(style.marker(ax, 0.85), pitch)
    ax.scatter(units["slope"], y, s=size**2, c=units["colour"].tolist(), linewidths=0, zorder=3)
    style.mark(ax, 0)
    # A patient with a handful of cells would otherwise squeeze the others into a line.
    reach = 5 * half_width.median() + units["slope"].abs().quantile(0.9)
    left, right = ax.get_xlim()
    ax.set(
        xlim=(max(left, min(-reach, 1.05 * units["slope"].min())), min(right, max(reach, 1.05 * units["slope"].max())))
    )
    names = style.row_names(ax, units["sample"].tolist(), 0.4)
    if style.rows_that_fit(ax, names) == len(names):
        style.label_rows(ax, names)
    else:
        ax.set(yticks=[], ylim=(len(units), -1), ylabel=f"{len(units)} samples")
    ax.set_xlabel(f"Slope on {style.scale_of(adata, key, niche)}")
    style.set_title(ax, style.triplet_title(gene, index, niche, units["sigma"].iloc[0]))
    return ax
