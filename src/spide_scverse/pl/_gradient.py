import numpy as np
from matplotlib.axes import Axes

from spide_scverse._data.checks.arguments import check_whole
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse.pl import _style as style
from spide_scverse.pl._curves import IndexCells, draw_curves
from spide_scverse.pl._legend import Legend


@style.plot(after="tl.fit")
def gradient(
    data: Data,
    *,
    gene: str,
    index: str,
    niche: str,
    sigma: float | None = None,
    n_bins: int = 8,
    layer: str | None = None,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot a gene's expression along a distance or any other niche, with a curve for each arm.

    Nothing is adjusted but depth, so the curves show the shape that the test's one slope sums up, leakage included.

    Parameters
    ----------
    sigma
        For a niche that has a bandwidth; by default the middle one.
    n_bins
        The points on a curve.

    Returns
    -------
    The Axes. A thin line is a patient's mean count at the index cells' median library size. A thick one is the mean of
    an arm's patients, in a band of one standard error. A continuous condition has one such curve for all the patients.
    Intensities are averaged as they are, and spots are weighted by their share of the index type.

    Examples
    --------
    >>> spide.tl.distance(adata, to={"cell_type": "Tumour"}, library_key="section")
    >>> spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30, gradients="distance")
    >>> spide.tl.fit(adata, sample_key="patient", condition="response", adjust=False)
    >>> ax = spide.pl.gradient(adata, gene="gene_0", index="T cell", niche="distance")
    """
    adata = resolve_table(data, table_key)
    check_whole(2, n_bins=n_bins)
    cells = IndexCells.read(adata, key, gene, index, niche, sigma, layer)
    if cells.table.empty:
        return style.nothing_to_draw(ax, f"No {index} {cells.noun} has a value of {niche}")
    x = cells.table["niche"]
    low, high = x.quantile([0.01, 0.99])
    bins = np.digitize(x, np.linspace(low, high, n_bins + 1)[1:-1])
    points = cells.means("scaled", bins).join(x.groupby(bins).mean().rename("x"), on="bin")
    if points.empty:
        return cells.too_few(ax, index)
    ax = style.axes(ax, 6, 4)
    draw_curves(ax, adata, key, cells.units, points, marker_size, legend)
    ax.set_xlabel(style.scale_of(adata, key, niche))
    ax.set_ylabel("Mean intensity" if cells.kind == "intensity" else "Mean normalised expression")
    style.set_title(ax, style.triplet_title(gene, index, niche, cells.sigma))
    return ax
