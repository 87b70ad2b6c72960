from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from spide_scverse._data.checks.arguments import check_whole
from spide_scverse._data.expression import read_expression
from spide_scverse._data.obs import Data, resolve_table, text
from spide_scverse._data.reading import read_cohort
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import current_fit, described_niche, one_niche
from spide_scverse._messages import require_known
from spide_scverse._run.threads import default_threads
from spide_scverse.pl import _style as style
from spide_scverse.pl._arms import colour_by_arm

# With fewer, a patient's mean in a bin is mostly noise.
MIN_CELLS = 5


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

    Examples
    --------
    >>> spide.tl.distance(adata, to={"cell_type": "Tumour"}, library_key="section")
    >>> spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30, gradients="distance")
    >>> spide.tl.fit(adata, sample_key="patient", condition="response", adjust=False)
    >>> ax = spide.pl.gradient(adata, gene="gene_0", index="T cell", niche="distance")
    """
    adata = resolve_table(data, table_key)
    check_whole(2, n_bins=n_bins)
    settings, fit = current_fit(adata, key).settings, store.read_fit(adata, key)
    info, _, sigma, values = one_niche(adata, key, niche, sigma)
    require_known([text(index)], info.types, "index", "the cell types")
    given = replace(settings, layer=layer or settings.layer, genes=None)
    cohort = read_cohort(adata, key, given, default_threads(), is_new=False).cohort
    is_index = (cohort.cell_type == info.types.index(text(index))) & (cohort.stratum >= 0) & np.isfinite(values)
    is_index &= fit.measured[cohort.unit, fit.gene_names.index(text(gene))] if text(gene) in fit.gene_names else True
    if not is_index.any():
        return style.nothing_to_draw(ax, f"No {index} cell has a value of {niche}")
    x, y = values[is_index], read_expression(adata, text(gene), layer, is_index, settings, np.asarray)[is_index]
    low, high = np.quantile(x, (0.01, 0.99))
    inner_edges = np.linspace(low, high, n_bins + 1)[1:-1]
    cells = pd.DataFrame({"unit": cohort.unit[is_index], "bin": np.digitize(x, inner_edges), "x": x, "y": y})
    points = cells.groupby(["unit", "bin"])["y"].agg(y="mean", n="size").query(f"n >= {MIN_CELLS}").reset_index()
    if points.empty:
        return style.nothing_to_draw(ax, f"No patient has {MIN_CELLS} {index} cells in a bin")

    ax = style.axes(ax, 6, 4)
    units = cohort.study.units.drop(columns=[] if settings.interaction else "group").iloc[points["unit"].unique()]
    units = colour_by_arm(ax, adata, key, units)[["colour", "line", "sample"]]
    points = points.join(units, on="unit").join(cells.groupby("bin")["x"].mean(), on="bin")
    for _, own in points.groupby("unit"):
        colour, line, sample = own[["colour", "line", "sample"]].iloc[0]
        ax.plot(own["x"], own["y"], color=colour, linestyle=line, linewidth=0.6, alpha=0.35, gid=sample)
    is_continuous = settings.condition is not None and not fit.contrasts["has_arms"].any()
    for _, own in (points.assign(colour="black") if is_continuous else points).groupby(["colour", "line"]):
        _draw_arm(ax, own)
    ax.set(xlabel=style.scale_of(described_niche(adata, key, niche)), ylabel="Mean normalised expression")
    style.set_title(ax, style.triplet_title(gene, index, niche, sigma), letters=48)
    return ax


def _draw_arm(ax: Axes, points: pd.DataFrame) -> None:
    curve, (colour, line) = points.groupby("x")["y"].agg(["mean", "sem"]), points[["colour", "line"]].iloc[0]
    low, high = curve["mean"] - curve["sem"], curve["mean"] + curve["sem"]
    ax.fill_between(curve.index, low, high, color=colour, alpha=0.2, linewidth=0)
    ax.plot(curve["mean"], color=colour, linestyle=line, linewidth=2.2, marker="o", markersize=4, gid="arm", zorder=3)
