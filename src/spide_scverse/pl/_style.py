"""What the plots share."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot, rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D

from spide_scverse._data.checks.arguments import check_positive
from spide_scverse._data.obs import column, text
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import described_niche
from spide_scverse._docstrings import HEADING, documented
from spide_scverse._model import NicheInfo
from spide_scverse.pl._room import LINE_HEIGHT, keep_apart, keep_wrapped, room, wrap

# Okabe and Ito's colour-blind safe palette, without its yellow.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DOWN, UP = PALETTE[:2]
MARKERS = "osD^vPX"
STYLE: dict[Any, bool] = dict.fromkeys(["text.parse_math", "text.usetex", "axes.grid"], False)
# These give way to any value that the user has set.
DEFAULTS: dict[Any, Any] = {
    "axes.titlesize": "medium",
    "axes.titlepad": 4,
    "xtick.labelsize": "small",
    "ytick.labelsize": "small",
    "legend.fontsize": "small",
    "legend.frameon": False,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1,
    "legend.labelspacing": 0.3,
}
SUSPECT = "leakage could explain"
INCHES_PER_LETTER = 0.07
TITLE_LETTERS = 80
# Matplotlib's own font. Arial and Helvetica have no subscripts.
SPARE_FONT = "DejaVu Sans"
PARAMETERS = """marker_size
    The markers' diameter in points; by default it follows `rcParams["lines.markersize"]` and the size of the Axes.
legend
    False for no legend or colour bar, a place such as `"upper left"`, or a dictionary of arguments to `Axes.legend`.
"""


def plot[**Arguments](
    after: str, reads_counts: bool = False
) -> Callable[[Callable[Arguments, Axes]], Callable[Arguments, Axes]]:
    """A `documented` plot, whose axis labels fit and which draws users' labels as plain text, dollar signs and all."""

    def decorate(function: Callable[Arguments, Axes]) -> Callable[Arguments, Axes]:
        @wraps(function)
        def styled(*data: Arguments.args, **arguments: Arguments.kwargs) -> Axes:
            if arguments.get("marker_size") is not None:
                check_positive(marker_size=arguments["marker_size"])  # type: ignore[arg-type]
            with _in_style():
                ax = function(*data, **arguments)
            keep_wrapped(ax, ax.xaxis.label)
            keep_wrapped(ax, ax.yaxis.label)
            return ax

        above, returns, below = (inspect.getdoc(function) or "").partition("Returns\n-------")
        summary, _, own = above.partition(HEADING)
        styled.__doc__ = summary + HEADING + PARAMETERS + own + returns + below
        return documented(after, reads_counts)(styled)

    return decorate


@contextmanager
def _in_style() -> Iterator[None]:
    # rc_context would also undo what a notebook's backend sets as it loads, and no figure would show.
    ours = {name: value for name, value in DEFAULTS.items() if rcParams[name] == rcParamsDefault[name]} | STYLE
    ours["font.family"] = list(dict.fromkeys([*rcParams["font.family"], SPARE_FONT]))
    before = {name: rcParams[name] for name in ours}
    rcParams.update(ours)
    try:
        yield
    finally:
        rcParams.update(before)


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """The user's, or those of a new figure that has this size in inches at 10 pt."""
    if ax is None:
        scale = rcParams["font.size"] / 10
        ax = pyplot.subplots(figsize=(scale * width, scale * height))[1]
        ax.figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.08)  # type: ignore[union-attr]
        ax.spines[["top", "right"]].set_visible(False)
    for made_earlier in ax.findobj(pyplot.Text):
        made_earlier.set(parse_math=False, family=list(dict.fromkeys([*made_earlier.get_fontfamily(), SPARE_FONT])))
    return ax


def nothing_to_draw(ax: Axes | None, message: str) -> Axes:
    ax = axes(ax, 4, 1.5)
    message = wrap(message, 0.8 * room(ax)[0], FontProperties())
    ax.text(0.5, 0.5, message, transform=ax.transAxes, ha="center", va="center")
    ax.set_axis_off()
    return ax


def font(of: str = "legend.fontsize") -> FontProperties:
    """That of a parameter in `rcParams`; by default the one for notes within a plot."""
    return FontProperties(size=rcParams[of])  # type: ignore[index]


def marker(ax: Axes, share: float, asked: float | None = None) -> float:
    """A diameter in points: the one asked for, or a share of that in `rcParams`, and less in a small panel."""
    return asked or share * rcParams["lines.markersize"] * _shrinkage(ax)


def line(ax: Axes, share: float) -> float:
    """A width in points, likewise. Presses lose lines under a quarter of a point."""
    return max(share * rcParams["lines.linewidth"] * _shrinkage(ax), 0.3)


def _shrinkage(ax: Axes) -> float:
    return float(np.clip((room(ax).prod() ** 0.5 / 72 / 4.5) ** 0.5, 0.5, 1))


def mark(ax: Axes, x: float) -> None:
    """The value that means no effect."""
    ax.axvline(x, color="0.3", linewidth=line(ax, 0.6), zorder=1)


def symbol(label: str, size: float, colour: Any, shape: Any = "o", mew: float = 0, **edge: Any) -> Line2D:
    """An entry of a legend."""
    return Line2D([], [], ls="", marker=shape, ms=size, color=colour, label=label, mew=mew, **edge)


def width_of(labels: Sequence[str]) -> float:
    """Roughly, in inches at 10 pt."""
    return INCHES_PER_LETTER * max((len(line) for label in labels for line in str(label).splitlines()), default=0)


def set_title(ax: Axes, *lines: str) -> None:
    title = ax.set_title("\n".join(filter(None, lines)))
    keep_wrapped(ax, title, 0.55 * TITLE_LETTERS * title.get_fontproperties().get_size())


def row_names(ax: Axes, labels: Sequence[str], share: float = 0.5) -> list[str]:
    """Wrapped to a share of the panel's width."""
    return [wrap(str(label), share * room(ax)[0], font("ytick.labelsize")) for label in labels]


def rows_that_fit(ax: Axes, labels: Sequence[str]) -> int:
    """How many of the first labels have room, under a title and over an axis."""
    n_lines = np.maximum.accumulate([label.count("\n") + 1 for label in labels])
    needed = np.arange(1, len(labels) + 1) * (1.15 * LINE_HEIGHT * n_lines - 0.25) * font("ytick.labelsize").get_size()
    return max(int((needed <= room(ax)[1] - 6.5 * rcParams["font.size"]).sum()), 1)


def axes_with_rows(ax: Axes | None, labels: Sequence[str], width: float, keep_all: bool) -> tuple[Axes, list[str]]:
    """Axes for rows with long labels, and those labels that have room, wrapped. `width` is without them."""
    n_lines = max(sum(len(line) // 55 + 1 for line in label.splitlines()) for label in labels)
    ax = axes(ax, width + min(width_of(labels), 3.8), 1.5 + (0.1 + 0.14 * n_lines) * max(len(labels), 3))
    labels = row_names(ax, labels)
    return ax, labels if keep_all else labels[: rows_that_fit(ax, labels)]


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """From the top down, with every other row shaded."""
    for row in range(0, len(labels), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
    name_rows(ax, labels)


def name_rows(ax: Axes, labels: Sequence[str]) -> None:
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.set_yticks(range(len(labels)), labels)
    ax.tick_params(axis="y", length=0, labelsize=rcParams["ytick.labelsize"])
    keep_apart(ax.yaxis)


def label_rows_beside(ax: Axes, labels: Sequence[str]) -> None:
    beside = ax.secondary_yaxis("right")
    beside.set_ticks(range(len(labels)), labels, color="0.3")
    beside.tick_params(length=0)
    beside.spines[:].set_visible(False)
    keep_apart(beside.yaxis)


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


def scale_of(adata: AnnData, key: str, name: str) -> str:
    """What slopes on a niche are per unit of."""
    niche, are_cells = described_niche(adata, key, name), store.read_niche_info(adata, key).proportions_key is None
    amount = {"type": f"niche {'density' if are_cells else 'percentage'}", "ligand": niche.name}.get(niche.kind)
    return f"log(1 + {amount})" if amount else niche.name


def noun(info: NicheInfo) -> str:
    """What a row of the data is."""
    return "cell" if info.proportions_key is None else "spot"


def does_not_vary(info: NicheInfo, index: str, niche: str) -> str:
    return f"The {niche} niche does not vary around the {index} {noun(info)}s of any patient"
