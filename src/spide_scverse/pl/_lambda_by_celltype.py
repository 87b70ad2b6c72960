from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from spide_scverse import get
from spide_scverse._data.obs import Data
from spide_scverse.pl import _style as style


@style.plot(after="tl.test")
def lambda_by_celltype(
    data: Data,
    *,
    test: str | None = None,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot λ for each index type and bandwidth against 1, with the patients and cells behind each type.

    After `tl.calibrate`, the null's range lies behind each point. A point beyond it is signal; a range away from 1 is a
    test not to trust.

    Returns
    -------
    The Axes, with what `get.lambda_by_celltype` returns.

    Examples
    --------
    >>> ax = spide.pl.lambda_by_celltype(adata)
    """
    table = get.lambda_by_celltype(data, test=test, table_key=table_key, key=key)
    if table["lambda"].isna().all():
        return style.nothing_to_draw(ax, "No triplet was tested")
    types = table.drop_duplicates("index_type").sort_values(["n_samples_min_cells", "n_cells"], ascending=False)
    names, contrasts = types["index_type"].tolist(), table["contrast"].unique().tolist()
    n_series = len(table) / len(names)
    legend_height = 0.1 * n_series * (1 + 2 * (len(contrasts) > 1))
    ax = style.axes(ax, 5.8 + style.width_of(names), 1.9 + legend_height + len(names) * (0.14 + 0.04 * n_series))
    ax.axvline(1, color="0.3", linewidth=1, zorder=1)
    _draw_points(ax, table, names, contrasts)
    known = table.filter(["lambda", "null_low", "null_high"]).melt()["value"].dropna().to_numpy()
    ax.set_xlim(min(0.5, known.min(initial=1) - 0.1), max(1.5, known.max(initial=1) * 1.05))
    ax.set_xlabel("Inflation factor λ")
    _label_rows(ax, types)
    style.set_title(
        ax, "Pooled test" if contrasts == ["pooled"] else contrasts[0] if len(contrasts) == 1 else "", letters=40
    )
    return ax


def _draw_points(ax: Axes, table: pd.DataFrame, names: list[str], contrasts: list[str]) -> None:
    sigmas, series = sorted(set(table["sigma"])), table.groupby(["contrast", "sigma"], observed=True)
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(sigmas)))
    y = np.array([names.index(name) for name in table["index_type"]]) + 0.8 * (
        (series.ngroup() + 0.5) / series.ngroups - 0.5
    )
    for (contrast, sigma), part in series:
        colour, marker = colours[sigmas.index(sigma)], style.MARKERS[contrasts.index(contrast) % len(style.MARKERS)]
        label = f"σ = {sigma:g} µm" + (f"\n{fill(str(contrast), 30)}" if len(contrasts) > 1 else "")
        ax.scatter(part["lambda"], y[part.index], s=20, color=colour, marker=marker, label=label, zorder=2)
    if "null" in table:
        label = f"range under the {table['null'].dropna().iloc[0]} null"
        ax.hlines(y, table["null_low"], table["null_high"], color="0.75", linewidth=3, label=label, zorder=0.5)
    n_columns = 2 if len(contrasts) > 1 else 3 if "null" in table else 4
    style.legend_below(ax, 4.5, ncols=n_columns, columnspacing=1)


def _label_rows(ax: Axes, types: pd.DataFrame) -> None:
    style.label_rows(ax, types["index_type"].tolist())
    labels = [
        f"{row.n_samples_min_cells} of {row.n_samples} samples, {row.n_cells:,} cells" for row in types.itertuples()
    ]
    style.label_rows_beside(ax, labels)
