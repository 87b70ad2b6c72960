import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from spide_scverse import get
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored.current import described_niche
from spide_scverse.pl import _style as style
from spide_scverse.pl._arms import colour_by_arm

MAX_NAMED = 60


@style.plot(after="tl.fit", reads_counts=True)
def slopes(
    data: Data,
    *,
    gene: str,
    index: str,
    niche: str,
    sigma: float | None = None,
    layer: str | None = None,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot each patient's own slope for one triplet, with its 95% interval.

    Returns
    -------
    The Axes, with what `get.slopes` returns.

    Examples
    --------
    >>> ax = spide.pl.slopes(adata, gene="gene_0", index="T cell", niche="Tumour")
    """
    adata = resolve_table(data, table_key)
    units = get.slopes(adata, gene=gene, index=index, niche=niche, sigma=sigma, layer=layer, key=key)
    units = units.dropna(subset="slope").sort_values("slope")
    if units.empty:
        return style.nothing_to_draw(ax, f"The {niche} niche does not vary around the {index} cells of any patient")
    named = len(units) <= MAX_NAMED
    ax = style.axes(ax, 5.6 + style.width_of(units["sample"].tolist()), 1.5 + 0.16 * min(len(units), MAX_NAMED))
    units = colour_by_arm(ax, adata, key, units)
    y, half_width = np.arange(len(units)), ndtri(0.975) * units["se"]
    low, high = units["slope"] - half_width, units["slope"] + half_width
    ax.hlines(y, low, high, units["colour"].tolist(), units["line"].tolist(), linewidth=1.2)
    ax.scatter(units["slope"], y, s=20 if named else 6, c=units["colour"].tolist(), zorder=3)
    ax.axvline(0, color="0.3", linewidth=1, zorder=1)
    # A patient with a handful of cells would otherwise squeeze the others into a line.
    reach = 5 * half_width.median() + units["slope"].abs().quantile(0.9)
    left, right = ax.get_xlim()
    ax.set(
        xlim=(max(left, min(-reach, 1.05 * units["slope"].min())), min(right, max(reach, 1.05 * units["slope"].max())))
    )
    if named:
        style.label_rows(ax, units["sample"].tolist())
    else:
        ax.set(yticks=[], ylim=(len(units), -1), ylabel=f"{len(units)} samples")
    ax.set_xlabel(f"Slope on {style.scale_of(described_niche(adata, key, niche))}")
    style.set_title(ax, style.triplet_title(gene, index, niche, units["sigma"].iloc[0]), letters=45)
    return ax
