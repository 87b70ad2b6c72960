import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from spide_scverse import get
from spide_scverse._data.obs import Data, resolve_table, texts
from spide_scverse._data.stored import store
from spide_scverse._messages import require_known
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_legend, is_narrow
from spide_scverse.pl._room import room
from spide_scverse.pl._rows import Names


@style.plot(after="tl.test")
def lambda_by_celltype(
    data: Data,
    *,
    test: str | None = None,
    index: Names = None,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot λ for each index type and bandwidth against 1, with the patients and cells behind each type.

    After `tl.calibrate`, the null's range lies behind each point. A point beyond it is signal; a range away from 1 is a
    test not to trust.

    Parameters
    ----------
    index
        The index types to draw; all by default.

    Returns
    -------
    The Axes, with what `get.lambda_by_celltype` returns. A narrow panel leaves out the numbers of patients and cells.

    Examples
    --------
    >>> ax = spide.pl.lambda_by_celltype(adata)
    """
    adata = resolve_table(data, table_key)
    table = get.lambda_by_celltype(adata, test=test, key=key)
    if (wanted := texts(index)) is not None:
        require_known(wanted, table["index_type"].unique(), "index", "the fitted index types")
        table = table[table["index_type"].isin(wanted)].reset_index(drop=True)
    if table["lambda"].isna().all():
        return style.nothing_to_draw(ax, "No triplet was tested")
    types = table.drop_duplicates("index_type").sort_values(["n_samples_min_cells", "n_cells"], ascending=False)
    names, contrasts = types["index_type"].tolist(), table["contrast"].unique().tolist()
    n_series = len(table) / len(names)
    legend_height = 0.1 * n_series * (1 + (len(contrasts) > 1))
    ax = style.axes(ax, 5.8 + style.width_of(names), 1.5 + legend_height + len(names) * (0.14 + 0.04 * n_series))
    style.mark(ax, 1)
    pitch = 0.6 * room(ax)[1] / len(table)
    size = marker_size or min(style.marker(ax, 0.8), max(1.2 * pitch, style.marker(ax, 0.45)))
    add_legend(ax, _draw_points(ax, table, names, contrasts, size, pitch), legend, beside=False)
    known = table.filter(["lambda", "null_low", "null_high"]).melt()["value"].dropna().to_numpy()
    ax.set_xlim(min(0.5, known.min(initial=1) - 0.1), max(1.5, known.max(initial=1) * 1.05))
    ax.set_xlabel("Inflation factor λ")
    style.label_rows(ax, style.row_names(ax, names))
    if not is_narrow(ax):
        noun, rows = style.noun(store.read_niche_info(adata, key)), types.itertuples()
        sizes = [f"{row.n_samples_min_cells} of {row.n_samples} samples, {row.n_cells:,} {noun}s" for row in rows]
        style.label_rows_beside(ax, sizes)
    style.set_title(ax, "Pooled test" if contrasts == ["pooled"] else contrasts[0] if len(contrasts) == 1 else "")
    return ax


def _draw_points(
    ax: Axes, table: pd.DataFrame, names: list[str], contrasts: list[str], size: float, pitch: float
) -> list[Artist]:
    sigmas, series = sorted(set(table["sigma"])), table.groupby(["contrast", "sigma"], observed=True)
    colours = dict(zip(sigmas, colormaps["viridis"](np.linspace(0, 0.85, len(sigmas))), strict=True))
    markers = dict(zip(contrasts, style.MARKERS * len(contrasts), strict=False))
    y = np.array([names.index(name) for name in table["index_type"]]) + 0.8 * (
        (series.ngroup() + 0.5) / series.ngroups - 0.5
    )
    for (contrast, sigma), part in series:
        look = {"color": colours[sigma], "marker": markers[contrast], "label": f"σ = {sigma:g} µm", "linewidths": 0}
        ax.scatter(part["lambda"], y[part.index], s=size**2, zorder=2, **look)
    handles: list[Artist] = [style.symbol(style.bandwidth(sigma), size, colour) for sigma, colour in colours.items()]
    if len(contrasts) > 1:
        handles += [style.symbol(contrast, size, "0.4", shape) for contrast, shape in markers.items()]
    if "null" in table:
        label, width = f"{table['null'].dropna().iloc[0]} null's range", min(0.6 * size, 0.7 * pitch)
        handles.append(ax.hlines(y, table["null_low"], table["null_high"], "0.75", lw=width, label=label, zorder=0.5))
    return handles
