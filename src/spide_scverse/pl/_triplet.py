import numpy as np
from matplotlib.axes import Axes

from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored.current import described_niche
from spide_scverse.get._slopes import by_patient
from spide_scverse.pl import _style as style
from spide_scverse.pl._arms import colour_by_arm


@style.plot(after="tl.fit", reads_counts=True)
def triplet(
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
    """Plot a gene's expression against a niche, adjusted as the test adjusts it, with a line per patient.

    A line has the patient's slope from `get.slopes`. The points are fifths of the patient's cells.

    Returns
    -------
    The Axes. Both axes are centred on each patient's own means.

    Examples
    --------
    >>> ax = spide.pl.triplet(adata, gene="gene_0", index="T cell", niche="Tumour")
    """

    adata = resolve_table(data, table_key)
    found = by_patient(adata, key, gene, index, niche, None, sigma, layer)
    units = found.slopes().dropna(subset="slope")
    if units.empty:
        return style.nothing_to_draw(ax, f"The {niche} niche does not vary around the {index} cells of any patient")
    ax, bins = style.axes(ax, 6, 4), found.binned()
    opacity = float(np.clip(4 / len(units) ** 0.5, 0.3, 0.9))
    for unit, row in colour_by_arm(ax, adata, key, units).iterrows():
        x, y = bins[unit].T
        ends = np.array([np.nanmin(x), np.nanmax(x)])
        ax.scatter(x, y, s=9, color=row["colour"], alpha=opacity / 2, linewidths=0)
        ax.plot(ends, row["slope"] * ends, color=row["colour"], linestyle=row["line"], alpha=opacity, gid=row["sample"])
    ax.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    ax.set(xlabel=f"{style.scale_of(described_niche(adata, key, niche))}, centred", ylabel="Adjusted log expression")
    style.set_title(ax, style.triplet_title(gene, index, niche, found.sigma), letters=48)
    return ax
