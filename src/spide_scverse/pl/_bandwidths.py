import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_whole
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_colour_bar, is_narrow
from spide_scverse.pl._room import room
from spide_scverse.pl._rows import Names, chosen_rows

TRIPLET = ["gene", "index_type", "niche_type", "contrast"]
ROWS = 15


@style.plot(after="tl.test")
def bandwidths(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    gene: Names = None,
    index: Names = None,
    niche: Names = None,
    n: int | None = None,
    legend: Legend = True,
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
        How many triplets to draw; by default 15, or as many as have room.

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
    sigmas, top = store.read_fit_info(adata, key).settings.sigmas, table.head(n or ROWS)
    labels = [f"{row.gene}{'†' * bool(row.leak_suspect)} {style.describe(row)}" for row in top.itertuples()]
    ax, labels = style.axes_with_rows(ax, labels, 1.6 + max(0.55 * len(sigmas), 2), keep_all=n is not None)
    top, by_sigma = top.head(len(labels)), (get.results(adata, test=test, sigma=sigma, key=key) for sigma in sigmas)
    stat = np.column_stack([_statistics(top, rows) for rows in by_sigma])

    largest = np.nanmax(np.abs(stat))
    image = ax.imshow(stat, cmap="RdBu_r", vmin=-largest, vmax=largest, aspect="auto", interpolation="none")
    has_numbers = bool(0.4 * room(ax)[0] / len(sigmas) > 2.3 * style.font().get_size())
    for row, column in np.argwhere(np.isfinite(stat) & has_numbers):
        colour = "white" if abs(stat[row, column]) > 0.6 * largest else "black"
        label = f"{stat[row, column]:.{int(abs(stat[row, column]) < 9.95)}f}".replace("-", "−")
        ax.text(column, row, label, ha="center", va="center", font=style.font(), color=colour)
    numbers_suffice = has_numbers and is_narrow(ax)
    add_colour_bar(ax, image, "Signed statistic", False if numbers_suffice else legend)
    ax.set_xticks(range(len(sigmas)), [f"{sigma:g}" for sigma in sigmas])
    style.name_rows(ax, labels)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_xlabel("Bandwidth σ (µm)" + f"\n† {style.SUSPECT}" * bool(top["leak_suspect"].any()))
    style.set_title(ax, title + ": signed statistic" * numbers_suffice)
    return ax


def _statistics(top: pd.DataFrame, rows: pd.DataFrame) -> pd.Series:
    rows = rows[rows["gene"].isin(top["gene"])]
    return top[TRIPLET].astype(str).merge(rows.astype(dict.fromkeys(TRIPLET, str)), "left", TRIPLET)["stat"]
