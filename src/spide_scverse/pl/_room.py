"""How much room a plot has, in points, and what waits until the figure's layout has settled it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox

from spide_scverse._arrays import Array

# Before any layout, matplotlib leaves this share of a figure to the Axes themselves.
INNER_SHARE = 0.775
LINE_HEIGHT = 1.2


def room(ax: Axes) -> Array:
    """Roughly the width and height of the whole panel, with its labels. Other panels do not change them."""
    cell = ax.get_subplotspec()
    box = ax.get_position(original=True) if cell is None else cell.get_position(ax.figure)  # type: ignore[arg-type]
    return np.array(box.size) * ax.figure.bbox.size * 72 / ax.figure.dpi / INNER_SHARE


def extent(ax: Axes) -> Array:
    """The width and height of the Axes as they are now."""
    return np.array(ax.bbox.size) * 72 / ax.figure.dpi


def when_drawn(ax: Axes, function: Callable[..., None], *arguments: Any) -> None:
    """Call a function each time that the Axes are about to be measured or drawn, when their `extent` is known.

    Its last argument is the renderer. To measure without that one would reset the resolution of a PDF being saved.
    """
    if not isinstance(ax.get_axes_locator(), _Locator):
        ax.set_axes_locator(_Locator(ax, ax.get_axes_locator()))
    ax.add_artist(_Step(partial(function, *arguments)))


class _Step(Artist):
    """An artist, so that clearing the Axes forgets it."""

    def __init__(self, run: Callable[[Any], None]) -> None:
        super().__init__()
        self.run = run
        self.set_visible(False)


@dataclass
class _Locator:
    """Matplotlib asks where an Axes is before it measures or draws any part of it, and has no other such hook."""

    ax: Axes
    earlier: Any

    def __call__(self, _: Any, renderer: Any) -> Bbox:
        ax = self.ax  # for an inset, matplotlib may pass its parent
        place = self.earlier(ax, renderer) if self.earlier else ax.get_position(original=True)
        ax.apply_aspect(place)
        for step in ax.artists:
            if isinstance(step, _Step) and renderer is not None:
                step.run(renderer)
        return place

    def get_subplotspec(self) -> Any:
        """`tight_layout` needs this."""
        return self.ax.get_subplotspec()


def text_width(text: str, font: FontProperties) -> float:
    return max(_line_width(line, font.copy()) for line in text.split("\n"))


@lru_cache(4096)
def _line_width(line: str, font: FontProperties) -> float:
    return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]


def wrap(text: str, width: float, font: FontProperties) -> str:
    """Into lines of like length. They break at spaces, and after the underscores of a word that is too long."""
    lines = []
    for paragraph in text.split("\n"):
        words = [
            part
            for word in re.findall(r"(?:[^ ]| \+ )+ *", paragraph)
            for part in (
                re.split(r"(?<=[_/])|(?<=\w-)(?=[^\W\d])", word) if text_width(word.rstrip(), font) > width else [word]
            )
        ]
        shortest = min((_filled(words, share * width, font) for share in (0.6, 0.7, 0.8, 0.9, 1)), key=len)
        lines += shortest
    return "\n".join(line.rstrip() for line in lines)


def _filled(words: list[str], width: float, font: FontProperties) -> list[str]:
    lines = [""]
    for word in words:
        if lines[-1] and text_width(lines[-1] + word.rstrip(), font) > width:
            lines.append("")
        lines[-1] += word
    return lines


def keep_wrapped(ax: Axes, label: Text, most: float = np.inf) -> None:
    """Keep a title or an axis label about as short as its side of the Axes, until the user replaces it."""
    when_drawn(ax, _rewrap, ax, label, label.get_text(), most)


def _rewrap(ax: Axes, label: Text, source: str, most: float, _: Any) -> None:
    if "".join(label.get_text().split()) == "".join(source.split()):
        font = label.get_fontproperties()
        side = max(extent(ax)[int(label is ax.yaxis.label)] + 0.5 * font.get_size(), 10 * font.get_size())
        label.set_text(wrap(source, min(side, most), font))


def keep_apart(axis: Axis) -> None:
    """Shrink the names of rows or columns where they would otherwise run into each other."""
    if names := axis.get_ticklabels():
        size = names[0].get_fontproperties().get_size()
        when_drawn(axis.axes, _TickSize(axis, size, size))


@dataclass
class _TickSize:
    axis: Axis
    wanted: float
    last: float

    def __call__(self, _: Any) -> None:
        if not (names := self.axis.get_ticklabels()):
            return
        if (now := names[0].get_fontproperties().get_size()) != self.last:
            self.wanted = now
        is_rows = self.axis is self.axis.axes.yaxis
        pitch = extent(self.axis.axes)[int(is_rows)] / len(names)
        across = 1 if is_rows else np.sin(np.radians(names[0].get_rotation())) or 1
        n_lines = max(name.get_text().count("\n") for name in names) + 1
        self.last = float(np.clip(pitch * across / (LINE_HEIGHT * n_lines - 0.15), 1, self.wanted))
        self.axis.set_tick_params(labelsize=self.last)
