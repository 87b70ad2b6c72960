from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_whole
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse.pl import _style as style
from spide_scverse.pl._rows import Names, chosen_rows

TRIPLET = ["gene", "index_type", "niche_type", "contrast"]


@style.plot(after="tl.test")
def bandwidths(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    gene: Names = None,
    index: Names = None,
    niche: Names = None,
    n: int = 15,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot the statistics of the strongest triplets at each bandwidth, which shows how far each effect reaches.

    A dagger marks a triplet that leakage could explain.

    Parameters
    ----------
    gene, index, niche
        Choose among these only.
    n
        How many triplets to draw.

    Returns
    -------
    The Axes, with the `stat` that `get.results` returns at each bandwidth.

    Examples
    --------
    >>> ax = spide.pl.bandwidths(adata, n=8)
    """
    adata = resolve_table(data, table_key)
    check_whole(1, n=n)
    table, title = chosen_rows(get.results(adata, test=test, key=key), contrast, gene=gene, index=index, niche=niche)
    if table.empty:
        return style.nothing_to_draw(ax, "No such triplet was tested")
    sigmas, top = store.read_fit_info(adata, key).settings.sigmas, table.head(n)
    by_sigma = (get.results(adata, test=test, sigma=sigma, key=key) for sigma in sigmas)
    stat = np.column_stack([_statistics(top, rows) for rows in by_sigma])
    labels = [fill(f"{row.gene}{'†' * bool(row.leak_suspect)} {style.describe(row)}", 55) for row in top.itertuples()]
    per_row = 0.1 + 0.14 * max(label.count("\n") + 1 for label in labels)
    ax = style.axes(ax, 1.6 + max(0.55 * len(sigmas), 2) + style.width_of(labels), 1.5 + per_row * max(len(top), 4))

    largest = np.nanmax(np.abs(stat))
    image = ax.imshow(stat, cmap="RdBu_r", vmin=-largest, vmax=largest, aspect="auto")
    for row, column in zip(*np.nonzero(np.isfinite(stat)), strict=True):
        colour = "white" if abs(stat[row, column]) > 0.6 * largest else "black"
        label = f"{stat[row, column]:.1f}".replace("-", "−")
        ax.text(column, row, label, ha="center", va="center", size="small", color=colour)
    ax.figure.colorbar(image, ax=ax, label="Signed statistic", shrink=0.7)
    ax.set_xticks(range(len(sigmas)), [f"{sigma:g}" for sigma in sigmas])
    ax.set_yticks(range(len(labels)), labels, fontsize="small")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_xlabel("Bandwidth σ (µm)" + f"\n† {style.SUSPECT}" * bool(top["leak_suspect"].any()))
    style.set_title(ax, title, letters=32)
    return ax


def _statistics(top: pd.DataFrame, rows: pd.DataFrame) -> pd.Series:
    rows = rows[rows["gene"].isin(top["gene"])]
    return top[TRIPLET].astype(str).merge(rows.astype(dict.fromkeys(TRIPLET, str)), "left", TRIPLET)["stat"]
