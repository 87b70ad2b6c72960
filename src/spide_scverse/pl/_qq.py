from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from scipy.special import betaincinv

from spide_scverse import get
from spide_scverse._arrays import middle
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse.pl import _style as style
from spide_scverse.pl._rows import Names, chosen_rows

POINTS = 200
LEGEND_ROWS = 16


@style.plot(after="tl.test")
def qq(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    index: Names = None,
    sigma: float | None = None,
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
    The Axes, with what `get.results` returns at that bandwidth.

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
    by_type = {str(name): p.to_numpy() for name, p in table.groupby("index_type", observed=True)["pvalue"]}
    labels, n_columns = [fill(name, 30) for name in by_type], -(-len(by_type) // LEGEND_ROWS)
    n_lines = sum(label.count("\n") + 1.4 for label in labels) / n_columns
    ax = style.axes(ax, 4.2 + n_columns * (0.6 + max(style.width_of(labels), 1)), max(3.8, 1.2 + 0.145 * n_lines))
    colour = style.colours(adata, store.read_niche_info(adata, key).cluster_key, list(by_type))

    handles = []
    for number, (name, pvalues) in enumerate(by_type.items()):
        rank = np.unique(np.geomspace(1, len(pvalues), POINTS).astype(int))
        marker = style.MARKERS[number // len(style.PALETTE) % len(style.MARKERS)]
        expected, observed = -np.log10((rank - 0.5) / len(pvalues)), -np.log10(pvalues[rank - 1])
        handles += ax.plot(
            expected, observed, marker=marker, markersize=3, linewidth=0.6, color=colour[name], label=labels[number]
        )
    n = max(map(len, by_type.values()))
    rank = np.geomspace(1, n, POINTS)
    expected, band = -np.log10((rank - 0.5) / n), [-np.log10(betaincinv(rank, n + 1 - rank, p)) for p in (0.025, 0.975)]
    null = ax.fill_between(expected, band[0], band[1], color="0.88", linewidth=0, zorder=0, label="null, 95% range")
    ax.plot(expected, expected, color="0.3", linewidth=1, zorder=1)
    ax.set(xlabel="Expected −log₁₀ p", ylabel="Observed −log₁₀ p", xlim=(0, None), ylim=(0, None))
    style.set_title(ax, f"{title}, {style.bandwidth(sigma)}", letters=45)
    style.legend_beside(ax, [*handles, null], ncols=n_columns, markerscale=1.6)
    return ax
