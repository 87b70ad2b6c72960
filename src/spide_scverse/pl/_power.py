from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from spide_scverse import get
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._results.overview import POWER
from spide_scverse.get._power import Numbers
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_legend

AXES = {"n_samples": "Patients in all", "n_sections": "Sections per patient", "n_cells": "{}s per section"}
LINES = ("-", "--", ":", "-.")


@style.plot(after="tl.test")
def power(
    data: Data,
    *,
    n_samples: int | Sequence[int] | None = None,
    log2fc: Numbers = (0.25, 0.5, 1),
    n_sections: Numbers | None = None,
    n_cells: Numbers | None = None,
    fdr: float = 0.05,
    prevalence: float = 0.01,
    one_sided: float = 0.5,
    test: str | None = None,
    contrast: str | None = None,
    index: str | Sequence[str] | None = None,
    niche: str | Sequence[str] | None = None,
    sigma: float | None = None,
    rng: int | np.random.Generator | None = 0,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot the share of true effects that a study would call against its size, with this one as its pilot.

    The x axis is the first of `n_samples`, `n_sections` and `n_cells` that has several values.

    Parameters
    ----------
    n_samples, n_sections, n_cells
        The patients in all arms together, the sections of each, and the cells in each section, as in `get.power`.
    log2fc
        The true sizes of the effects, each of which gets a colour.
    prevalence, one_sided, index, niche, sigma
        What is supposed of the effects, as in `get.power`.

    Returns
    -------
    The Axes, with what `get.power` returns. A grey line marks the usual aim of 0.8.

    Examples
    --------
    >>> ax = spide.pl.power(adata, log2fc=[0.25, 0.5], n_sections=[1, 3])
    """
    asked = {name: value for name, value in locals().items() if name not in ("marker_size", "legend", "ax")}
    table = get.power(**asked)
    noun = style.noun(store.read_niche_info(resolve_table(data, table_key), key))
    along, *others = [name for name in AXES if table[name].nunique() > 1] or ["n_samples"]
    ax = style.axes(ax, 5.8, 3.6)
    width = style.line(ax, 1)
    colours = dict(zip(table["log2fc"].unique(), cycle(style.PALETTE)))
    handles = [Line2D([], [], color=colour, lw=width, label=f"log₂FC {size:g}") for size, colour in colours.items()]
    studies = table.groupby(others) if others else [((), table)]
    for (sizes, rows), line, marker in zip(studies, cycle(LINES), cycle(style.MARKERS)):
        look: dict[str, Any] = {
            "linestyle": line,
            "marker": marker,
            "markersize": style.marker(ax, 0.7, marker_size),
            "lw": width,
        }
        for size, curve in rows.sort_values(along).groupby("log2fc", sort=False):
            ax.plot(curve[along], curve["power"], color=colours[size], clip_on=False, **look)
        if others:
            handles.append(Line2D([], [], color=rcParams["text.color"], label=_counted(others, sizes, noun), **look))
    ax.axhline(POWER, color="0.6", linewidth=style.line(ax, 0.6), zorder=0)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set(xlabel=AXES[along].format(noun.title()), ylabel=f"Power at FDR {fdr:g}", ylim=(0, 1))
    fixed, name = [name for name in AXES if name not in (along, *others)], table["contrast"].iloc[0]
    held = _counted(fixed, table[fixed].iloc[0], noun) + " per section" * (fixed == ["n_cells"])
    style.set_title(ax, "Pooled test" if name == "pooled" else name, held)
    add_legend(ax, handles, legend)
    return ax


def _counted(names: Sequence[str], sizes: Iterable[Any], noun: str) -> str:
    """As in "2 sections × 1,500 cells"."""
    units = {"n_samples": "patient", "n_sections": "section", "n_cells": noun}
    shown = (f"{size:,.0f}" if size >= 10 else f"{size:.2g}" for size in sizes)
    return " × ".join(f"{n} {units[name]}{'s' * (n != '1')}" for name, n in zip(names, shown, strict=True))
