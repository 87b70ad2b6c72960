"""Legends and colour bars that cover nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import legend as legends
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.font_manager import FontProperties
from matplotlib.transforms import Affine2D, Bbox, ScaledTranslation

from spide_scverse.pl._room import LINE_HEIGHT, keep_wrapped, room, text_width, when_drawn, wrap

type Legend = bool | str | Mapping[str, Any]

# In letter heights: a narrower panel has no room for anything beside its Axes.
NARROW = 38


def is_narrow(ax: Axes) -> bool:
    return bool(room(ax)[0] < NARROW * rcParams["font.size"])


def add_legend(
    ax: Axes, handles: Sequence[Artist], legend: Legend = True, beside: bool = True, **arguments: Any
) -> legends.Legend | None:
    """Beside the Axes or, in a narrow panel, under their labels; unless the user's `legend` says where."""
    if not isinstance(legend, bool | str | Mapping):
        raise TypeError(f"legend={legend!r} must be True, False, a place such as 'upper left', or a dictionary.")
    if legend is False or not handles:
        return None
    asked = {"loc": legend} if isinstance(legend, str) else {} if legend is True else dict(legend)
    font, (width, height) = FontProperties(size=asked.get("fontsize", rcParams["legend.fontsize"])), room(ax)
    beside = beside and not is_narrow(ax)
    # Left to find its own labels, matplotlib would skip those that begin with an underscore.
    labels = [wrap(str(handle.get_label()), (0.3 if beside else 0.7) * width, font) for handle in handles]
    arguments |= {"handles": handles, "labels": labels, "alignment": "left"}
    if asked.keys() & {"loc", "bbox_to_anchor"}:
        return ax.legend(**arguments | asked)
    if beside:
        lines = sum(LINE_HEIGHT * (label.count("\n") + 1) + rcParams["legend.labelspacing"] for label in labels)
        place = {
            "loc": "upper left",
            "bbox_to_anchor": (1, 1),
            "ncols": int(lines * font.get_size() / height / 0.9) + 1,
        }
        return ax.legend(**place | arguments | asked)
    inches = Affine2D()
    anchor = ax.transAxes + ScaledTranslation(0, 0, inches + ax.figure.dpi_scale_trans)  # type: ignore[arg-type]
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": anchor, "borderaxespad": 0}
    drawn = ax.legend(**arguments | place | {"ncols": _columns(labels, width, font)} | asked)
    when_drawn(ax, _keep_under, ax, drawn, inches)
    return drawn


def _columns(labels: list[str], width: float, font: FontProperties) -> int:
    """The fewest that give the fewest rows."""
    extra = sum(rcParams[f"legend.{name}"] for name in ("handlelength", "handletextpad", "columnspacing"))  # type: ignore[index]
    widths = [text_width(label, font) + extra * font.get_size() for label in labels]
    for n_rows in range(1, len(labels)):
        columns = [max(widths[start : start + n_rows]) for start in range(0, len(labels), n_rows)]
        if sum(columns) <= width:
            return len(columns)
    return 1


def _keep_under(ax: Axes, drawn: legends.Legend, inches: Affine2D, renderer: Any) -> None:
    """One that is wider than the Axes reaches to the left, where their labels have made room already."""
    if drawn is ax.get_legend():
        parts = [*([ax.xaxis] if ax.axison else []), *ax.child_axes]
        taken = Bbox.union([ax.bbox, *filter(None, (part.get_tightbbox(renderer) for part in parts))])
        overhang = max(ax.bbox.intervalx.mean() + drawn.get_window_extent(renderer).width / 2 - taken.x1, 0)
        inches.clear().translate(-overhang / ax.figure.dpi, (taken.y0 - ax.bbox.y0) / ax.figure.dpi - 0.02)


def add_colour_bar(ax: Axes, drawn: ScalarMappable, label: str, legend: Legend = True, **arguments: Any) -> None:
    """As a part of the Axes, so that it takes no room from their neighbours and moves with them."""
    if legend is False:
        return
    size = FontProperties(size=rcParams["legend.fontsize"]).get_size()
    right_edge = ax.transAxes + ScaledTranslation(0.8 * size / 72, 0, ax.figure.dpi_scale_trans)
    bar = ax.inset_axes((1, 0.1, 0.9 * size / room(ax)[0], 0.8), transform=right_edge)
    ax.figure.colorbar(drawn, cax=bar, **arguments).outline.set_linewidth(0)
    bar.set_ylabel(label, size=size)
    bar.tick_params(labelsize=size, length=size / 3, pad=size / 4)
    keep_wrapped(bar, bar.yaxis.label)
