"""A gene's mean in bins of a niche, with no model: a thin curve for each patient and a thick one for each arm."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from spide_scverse._arrays import Array
from spide_scverse._data.expression import Expression
from spide_scverse._data.obs import text
from spide_scverse._data.reading import read_cohort
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import current_fit, one_niche
from spide_scverse._data.weights import type_weights
from spide_scverse._messages import require_known
from spide_scverse._run.threads import default_threads
from spide_scverse.pl import _style as style
from spide_scverse.pl._arms import colour_by_arm, is_continuous
from spide_scverse.pl._legend import Legend

# With fewer, a patient's mean in a bin is mostly noise.
MIN_CELLS = 5


@dataclass(frozen=True)
class IndexCells:
    table: pd.DataFrame  # `unit`, `weight`, `niche`, and the gene as it is (`raw`) and at one depth (`scaled`)
    units: pd.DataFrame
    sigma: float
    kind: str  # as in `Expression`
    noun: str

    @classmethod
    def read(
        cls, adata: AnnData, key: str, gene: str, index: str, niche: str, sigma: float | None, layer: str | None
    ) -> Self:
        settings, fit, gene = current_fit(adata, key).settings, store.read_fit(adata, key), text(gene)
        info, _, sigma, values = one_niche(adata, key, niche, sigma)
        require_known([text(index)], info.types, "index", "the cell types")
        given = replace(settings, layer=layer or settings.layer, genes=None)
        cohort = read_cohort(adata, key, given, default_threads(), is_new=False).cohort
        expression, weight = Expression.read(adata, gene, layer, settings), type_weights(adata, info, text(index))
        used = (weight > 0) & (cohort.stratum >= 0) & np.isfinite(values)
        used &= fit.measured[cohort.unit, fit.gene_names.index(gene)] if gene in fit.gene_names else True
        columns = {"unit": cohort.unit, "weight": weight, "niche": values, "raw": expression.values}
        table = pd.DataFrame(columns).assign(scaled=expression.at_median_depth(used) if used.any() else 0)[used]
        units = cohort.study.units.drop(columns=[] if settings.interaction else "group")
        return cls(table, units, sigma, expression.kind, style.noun(info))

    def means(self, column: str, bins: Array) -> pd.DataFrame:
        """The mean `y` of each `unit` in each `bin`. A spot counts as much as it holds of the index type."""
        cells = self.table.assign(bin=bins, total=self.table[column] * self.table["weight"], n=1)
        sums = cells.groupby(["unit", "bin"])[["total", "weight", "n"]].sum().query(f"n >= {MIN_CELLS}")
        return (sums["total"] / sums["weight"]).rename("y").reset_index()

    def too_few(self, ax: Axes | None, index: str) -> Axes:
        return style.nothing_to_draw(ax, f"No patient has {MIN_CELLS} {index} {self.noun}s in a bin")


def draw_curves(
    ax: Axes, adata: AnnData, key: str, units: pd.DataFrame, points: pd.DataFrame, size: float | None, legend: Legend
) -> None:
    """`points` has a `unit`, `x` and `y`."""
    units = colour_by_arm(ax, adata, key, units.iloc[points["unit"].unique()], legend)[["colour", "line", "sample"]]
    points, opacity = points.join(units, on="unit"), float(np.clip(2 / len(units) ** 0.5, 0.25, 0.6))
    for _, own in points.groupby("unit"):
        colour, line, sample = own[["colour", "line", "sample"]].iloc[0]
        ax.plot(own["x"], own["y"], color=colour, ls=line, lw=style.line(ax, 0.5), alpha=opacity, gid=sample)
    thick: dict[str, Any] = {
        "lw": style.line(ax, 1.4),
        "marker": "o",
        "ms": style.marker(ax, 0.8, size),
        "mew": 0,
        "zorder": 3,
    }
    for _, own in (points.assign(colour="black") if is_continuous(adata, key) else points).groupby(["colour", "line"]):
        curve, (colour, line) = own.groupby("x")["y"].agg(["mean", "sem"]), own[["colour", "line"]].iloc[0]
        low, high = curve["mean"] - curve["sem"], curve["mean"] + curve["sem"]
        ax.fill_between(curve.index, low, high, color=colour, alpha=0.15, linewidth=0)
        ax.plot(curve["mean"], color=colour, ls=line, gid="arm", **thick)
