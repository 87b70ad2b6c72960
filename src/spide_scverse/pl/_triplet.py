import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse.get._slopes import by_patient
from spide_scverse.pl import _style as style
from spide_scverse.pl._arms import colour_by_arm
from spide_scverse.pl._curves import IndexCells, draw_curves
from spide_scverse.pl._legend import Legend
from spide_scverse.pl._rows import shown_sigma

FIFTHS = ["low", "2", "3", "4", "high"]


@style.plot(after="tl.fit", reads_counts=True)
def triplet(
    data: Data,
    *,
    gene: str,
    index: str,
    niche: str,
    sigma: float | None = None,
    layer: str | None = None,
    adjusted: bool = True,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot a gene's expression against a niche, with a line per patient: as the test sees it, or as it is.

    Adjusted lines all cross the origin, which flatters any call. Look at `adjusted=False` too.

    Parameters
    ----------
    adjusted
        False draws each patient's plain mean in each fifth of their index cells, from the lowest niche to the highest.
        Depth, leakage and the other niches are left in. Spots are weighted by their share of the index type.

    Returns
    -------
    The Axes. An adjusted line has the patient's slope from `get.slopes`, its points are fifths of the patient's cells,
    and both axes are centred on the patient's own means. Unadjusted, a thick line is the mean of an arm's patients, in
    a band of one standard error.

    Examples
    --------
    >>> ax = spide.pl.triplet(adata, gene="gene_0", index="T cell", niche="Tumour")
    >>> ax = spide.pl.triplet(adata, gene="gene_0", index="T cell", niche="Tumour", adjusted=False)
    """
    adata = resolve_table(data, table_key)
    if not adjusted:
        sigma = shown_sigma(adata, key, gene, index, niche, sigma)
        cells = IndexCells.read(adata, key, gene, index, niche, sigma, layer)
        return _raw(ax, adata, key, cells, (gene, index, niche), marker_size, legend)
    found, info = by_patient(adata, key, gene, index, niche, None, sigma, layer), store.read_niche_info(adata, key)
    units = found.slopes().dropna(subset="slope")
    if units.empty:
        return style.nothing_to_draw(ax, style.does_not_vary(info, index, niche))
    ax, bins = style.axes(ax, 6, 4), found.binned()
    opacity = float(np.clip(4 / len(units) ** 0.5, 0.3, 0.9))
    area, width = style.marker(ax, 0.55, marker_size) ** 2, style.line(ax, 0.9)
    for unit, row in colour_by_arm(ax, adata, key, units, legend).iterrows():
        x, y = bins[unit].T
        ends = np.array([np.nanmin(x), np.nanmax(x)])
        ax.scatter(x, y, s=area, color=row["colour"], alpha=opacity / 2, linewidths=0)
        ax.plot(ends, row["slope"] * ends, c=row["colour"], ls=row["line"], lw=width, alpha=opacity, gid=row["sample"])
    ax.axhline(0, color="0.85", linewidth=style.line(ax, 0.5), zorder=0)
    measure = "intensity" if store.read_fit_info(adata, key).settings.measure == "intensity" else "expression"
    ax.set(xlabel=f"{style.scale_of(adata, key, niche)}, centred", ylabel=f"Adjusted log {measure}")
    style.set_title(ax, style.triplet_title(gene, index, niche, found.sigma))
    return ax


def _raw(
    ax: Axes | None,
    adata: AnnData,
    key: str,
    cells: IndexCells,
    names: tuple[str, str, str],
    marker_size: float | None,
    legend: Legend,
) -> Axes:
    # Equal values share a rank, so the order of the cells cannot make a trend.
    by_unit = cells.table.groupby("unit")["niche"]
    fifth = (len(FIFTHS) * (by_unit.rank() - 0.5) // by_unit.transform("size")).to_numpy(int)
    points = cells.means("raw", fifth).rename(columns={"bin": "x"})
    if points.empty:
        return cells.too_few(ax, names[1])
    ax = style.axes(ax, 6, 4)
    draw_curves(ax, adata, key, cells.units, points, marker_size, legend)
    ax.set_xticks(range(len(FIFTHS)), FIFTHS)
    ax.set_ylim(bottom=0 if points["y"].min() >= 0 else None)
    ax.set(xlabel="Niche, in fifths within each patient", ylabel=f"Mean {cells.kind} per {cells.noun}")
    style.set_title(ax, style.triplet_title(*names, cells.sigma))
    return ax
