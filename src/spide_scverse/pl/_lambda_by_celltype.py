from typing import TYPE_CHECKING

import numpy as np

from spide_scverse import get
from spide_scverse._data.table import Data

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARKERS = "osD^vPX"


def lambda_by_celltype(
    data: Data,
    *,
    test: str | None = None,
    ax: "Axes | None" = None,
    table_key: str | None = None,
    key: str = "spide",
) -> "Axes":
    """Plot λ for each index type and bandwidth against 1, with the patients and cells behind each type.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which `tl.test` has run.
    test
        `"condition"` or `"pooled"`. By default the condition test, or the pooled test where there is no condition.
    ax
        The Axes to draw on; by default, those of a new figure.
    table_key
        The table of a SpatialData that has several.
    key
        The name of the analysis.

    Returns
    -------
    The Axes, with what `get.lambda_by_celltype` returns.

    Examples
    --------
    >>> ax = spide.pl.lambda_by_celltype(adata)
    """
    from matplotlib import colormaps, pyplot

    table = get.lambda_by_celltype(data, test=test, table_key=table_key, key=key)
    types = table.drop_duplicates("index_type").sort_values(["n_samples_min_cells", "n_cells"], ascending=False)
    names, contrasts, sigmas = types["index_type"].tolist(), table["contrast"].unique(), sorted(set(table["sigma"]))
    series = table.groupby(["contrast", "sigma"], observed=True)
    if ax is None:
        width = 5.6 + 0.075 * max(map(len, names), default=0)
        height = 1.7 + 0.2 * len(contrasts) + len(names) * (0.24 + 0.02 * series.ngroups)
        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]

    ax.axvline(1, color="0.3", linewidth=1, zorder=1)
    for row in range(0, len(names), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(sigmas)))
    for number, ((contrast, sigma), part) in enumerate(series):
        offset = 0.7 * ((number + 0.5) / series.ngroups - 0.5)
        ax.scatter(
            part["lambda"],
            [names.index(name) + offset for name in part["index_type"]],
            s=24,
            color=colours[sigmas.index(sigma)],
            marker=MARKERS[list(contrasts).index(contrast) % len(MARKERS)],
            label=f"σ = {sigma:g} µm" + (f", {contrast}" if len(contrasts) > 1 else ""),
            zorder=2,
        )
    if table["lambda"].isna().all():
        ax.text(0.5, 0.5, "No triplet was tested", transform=ax.transAxes, ha="center", backgroundcolor="white")
    else:
        columns = len(contrasts) if len(contrasts) > 1 else min(len(sigmas), 4)
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4}
        legend = ax.legend(
            **below, ncols=min(columns, 4), frameon=False, fontsize="small", handletextpad=0, columnspacing=1
        )
        pyplot.setp(legend.get_texts(), parse_math=False)

    known = table["lambda"].dropna().to_numpy()
    ax.set_xlim(min(0.5, known.min(initial=1) - 0.1), max(1.5, known.max(initial=1) * 1.05))
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)
    ax.set_xlabel("Inflation factor λ")
    ax.set_yticks(range(len(names)), names, parse_math=False)
    behind = ax.secondary_yaxis("right")
    counts = zip(types["n_samples_min_cells"], types["n_samples"], types["n_cells"], strict=True)
    labels = [f"{enough} of {present} patients, {cells:,} cells" for enough, present, cells in counts]
    behind.set_ticks(range(len(names)), labels, fontsize="small", color="0.3")
    for axes in (ax, behind):
        axes.tick_params(axis="y", length=0)
    title = "Pooled test" if list(contrasts) == ["pooled"] else "Condition test"
    ax.set_title(
        f"{title}: {contrasts[0]}" if len(contrasts) == 1 and contrasts[0] != "pooled" else title,
        parse_math=False,
        wrap=True,
    )
    return ax
