"""What the plots share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from spide_scverse._data.obs import column, text
from spide_scverse._docstrings import documented
from spide_scverse._model import Niche

# Okabe and Ito's colour-blind safe palette, without its yellow.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DOWN, UP = PALETTE[:2]
MARKERS = "osD^vPX"
STYLE: dict[Any, bool] = dict.fromkeys(["text.parse_math", "text.usetex", "axes.grid", "legend.frameon"], False)
SUSPECT = "leakage could explain"
INCHES_PER_LETTER = 0.07


def plot[**Arguments](
    after: str, reads_counts: bool = False
) -> Callable[[Callable[Arguments, Axes]], Callable[Arguments, Axes]]:
    """A `documented` plot, which draws users' labels as plain text whatever dollar signs they hold."""
    return lambda function: _in_style()(documented(after, reads_counts)(function))


@contextmanager
def _in_style() -> Iterator[None]:
    # rc_context would also undo what a notebook's backend sets as it loads, and no figure would show.
    before = {name: rcParams[name] for name in STYLE}
    rcParams.update(STYLE)
    try:
        yield
    finally:
        rcParams.update(before)


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    if ax is None:
        ax = pyplot.subplots(figsize=(width, height))[1]
        ax.figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.08)  # type: ignore[union-attr]
        ax.spines[["top", "right"]].set_visible(False)
    for made_earlier in ax.findobj(pyplot.Text):
        made_earlier.set_parse_math(False)
    return ax


def nothing_to_draw(ax: Axes | None, message: str) -> Axes:
    ax = axes(ax, 4, 1.5)
    ax.text(0.5, 0.5, fill(message, 45), transform=ax.transAxes, ha="center", va="center")
    ax.set_axis_off()
    return ax


def width_of(labels: Sequence[str]) -> float:
    """Roughly, in inches."""
    return INCHES_PER_LETTER * max((len(line) for label in labels for line in str(label).splitlines()), default=0)


def set_title(ax: Axes, *lines: str, letters: int = 55) -> None:
    ax.set_title("\n".join(fill(line, letters) for line in lines if line), fontsize="medium")


def legend_beside(ax: Axes, handles: Sequence[Artist], **arguments: Any) -> None:
    """Left to find its own handles, matplotlib would skip the labels that begin with an underscore."""
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", alignment="left", **arguments)


def legend_below(ax: Axes, gap: float, **arguments: Any) -> None:
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=gap, fontsize="small", **arguments)


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """From the top down, with every other row shaded."""
    for row in range(0, len(labels), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.set_yticks(range(len(labels)), labels, fontsize="small")
    ax.tick_params(axis="y", length=0)


def label_rows_beside(ax: Axes, labels: Sequence[str]) -> None:
    beside = ax.secondary_yaxis("right")
    beside.set_ticks(range(len(labels)), labels, fontsize="small", color="0.3")
    beside.tick_params(length=0)


def colours(adata: AnnData, name: str | None, levels: Sequence[str]) -> dict[str, str]:
    """Scanpy's colours for a column of `obs` where the object has them, and otherwise the palette."""
    chosen = dict(zip(levels, cycle(PALETTE)))
    if name in adata.obs.columns and f"{name}_colors" in adata.uns:
        categories = pd.Categorical(column(adata, str(name), "colours")).categories
        own = np.asarray(adata.uns[f"{name}_colors"]).tolist()
        chosen |= dict(zip(map(text, categories), own, strict=False))
    return chosen


def describe(row: Any, between: str = " ") -> str:
    """The types of a row of any result table."""
    index, niche = getattr(row, "index_type", None), getattr(row, "niche_type", None)
    return ("" if pd.isna(index) else f"in {index}") + ("" if pd.isna(niche) else f"{between}near {niche}")


def bandwidth(sigma: float) -> str:
    """With spaces at which no line breaks."""
    return f"σ = {sigma:g} µm".replace(" ", "\N{NO-BREAK SPACE}")


def at_bandwidth(title: str, sigma: float) -> str:
    """A gradient has none."""
    return title if np.isnan(sigma) else f"{title}, {bandwidth(sigma)}"


def triplet_title(gene: str, index: str, niche: str, sigma: float) -> str:
    return at_bandwidth(f"{gene} in {index} {'along' if np.isnan(sigma) else 'near'} {niche}", sigma)


def scale_of(niche: Niche) -> str:
    """What slopes on the niche are per unit of."""
    return {"type": "log(1 + niche density)", "ligand": f"log(1 + {niche.name})", "gradient": niche.name}[niche.kind]
