import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from scipy.special import betaincinv

from spide_scverse import get
from spide_scverse._arrays import middle
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_legend, is_narrow
from spide_scverse.pl._rows import Names, chosen_rows

POINTS = 200
LEGEND_ROWS = 16
# In a narrow panel, a longer legend would leave no room for the plot.
MAX_NAMED = 6


@style.plot(after="tl.test")
def qq(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    index: Names = None,
    sigma: float | None = None,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot each index type's p-values against those of the null.

    An honest test follows the diagonal, and leaves it only at the end.

    Parameters
    ----------
    index
        The index types to draw; all by default.
    sigma
        The bandwidth; by default the middle one, since combined p-values are uniform only in their tail.

    Returns
    -------
    The Axes, with what `get.results` returns at that bandwidth. Of over six types, a narrow panel names the five with
    the smallest p-values.

    Examples
    --------
    >>> ax = spide.pl.qq(adata, sigma=30)
    """
    adata = resolve_table(data, table_key)
    sigmas = store.read_fit_info(adata, key).settings.sigmas
    sigma = sigmas[middle(sigmas)] if sigma is None else sigma
    table, title = chosen_rows(get.results(adata, test=test, sigma=sigma, key=key), contrast, index=index)
    if table.empty:
        return style.nothing_to_draw(ax, "No triplet was tested")
    by_type = {str(name): np.sort(p) for name, p in table.groupby("index_type", observed=True)["pvalue"]}
    ax = style.axes(ax, 4.2 + -(-len(by_type) // LEGEND_ROWS) * (0.6 + max(style.width_of(list(by_type)), 1)), 3.8)
    named = list(by_type)
    if is_narrow(ax) and len(named) > MAX_NAMED:
        named = sorted(named, key=lambda name: by_type[name][0])[: MAX_NAMED - 1]
    colour = style.colours(adata, store.read_niche_info(adata, key).cluster_key, named)

    size, handles = style.marker(ax, 0.55, marker_size), list[Artist]()
    for name, pvalues in by_type.items():
        rank = np.unique(np.geomspace(1, len(pvalues), POINTS).astype(int))
        expected, observed = -np.log10((rank - 0.5) / len(pvalues)), -np.log10(pvalues[rank - 1])
        (curve,) = ax.plot(expected, observed, ".-", c="0.6", ms=size, mew=0, lw=style.line(ax, 0.4), zorder=1.5)
        if name in named:
            marker = style.MARKERS[named.index(name) // len(style.PALETTE) % len(style.MARKERS)]
            curve.set(color=colour[name], marker=marker, label=name, zorder=2)
            handles.append(curve)
    if len(named) < len(by_type):
        handles.append(style.symbol(f"{len(by_type) - len(named)} other types", size / 2, "0.6"))
    n = max(map(len, by_type.values()))
    rank = np.geomspace(1, n, POINTS)
    expected, band = -np.log10((rank - 0.5) / n), [-np.log10(betaincinv(rank, n + 1 - rank, p)) for p in (0.025, 0.975)]
    null = ax.fill_between(expected, band[0], band[1], color="0.88", linewidth=0, zorder=0, label="null, 95%")
    ax.plot(expected, expected, color="0.3", linewidth=style.line(ax, 0.6), zorder=1)
    ax.set(xlabel="Expected −log₁₀ p", ylabel="Observed −log₁₀ p", xlim=(0, None), ylim=(0, None))
    style.set_title(ax, f"{title}, {style.bandwidth(sigma)}")
    add_legend(ax, [*handles, null], legend, markerscale=1.4)
    return ax
