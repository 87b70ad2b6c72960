"""Labels that keep clear of each other and of the points."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Annotation, Text

from spide_scverse._arrays import Array
from spide_scverse.pl import _style as style
from spide_scverse.pl._room import when_drawn

# In letter heights: the gaps to try between a label and its point, and the room around each.
DISTANCES = np.array([0.7, 1.5, 2.5, 4, 6, 8, 11, 15])
MARGIN = 0.25
DIRECTIONS = 16
LINE_STEPS = np.linspace(0, 1, 16)[:, None]


def label_points(ax: Axes, points: Array, labels: list[str], others: Array) -> None:
    """Put each label at the nearest free place, whatever size the Axes come to have. One that finds none is hidden."""
    line = {"arrowstyle": "-", "color": "0.6", "linewidth": style.line(ax, 0.35), "shrinkA": 0, "shrinkB": 2}
    look: dict[str, Any] = {
        "ha": "center",
        "va": "center",
        "font": style.font(),
        "in_layout": False,
        "bbox": {"pad": 0, "alpha": 0},
    }
    texts = [
        ax.annotate(label, point, (0, 0), textcoords="offset points", arrowprops=line, **look)
        for point, label in zip(points, labels, strict=True)
    ]
    when_drawn(ax, _place, ax, texts, others)


def _place(ax: Axes, texts: list[Annotation], others: Array, renderer: Any) -> None:
    per_point, centres = ax.figure.dpi / 72, ax.transData.transform(others)
    taken, written = np.hstack([centres - per_point, centres + per_point]), np.empty((0, 4))
    for text in (text for text in texts if text.axes is ax):
        text.set_visible(True)
        letter, anchor = text.get_fontproperties().get_size() * per_point, ax.transData.transform(text.xy)
        half = np.array(Text.get_window_extent(text, renderer).size) / 2 + MARGIN * letter
        # Outwards first, where a volcano has room.
        angles = np.linspace(0, 2 * np.pi, DIRECTIONS, endpoint=False) + np.pi * (text.xy[0] < 0)
        direction = np.column_stack([np.cos(angles), np.sin(angles)])
        to_edge = half * direction / np.abs(direction).max(1, keepdims=True)
        offsets = (DISTANCES[:, None, None] * letter * direction + to_edge).reshape(-1, 2)
        boxes, lines = (
            np.hstack([anchor + offsets - half, anchor + offsets + half]),
            anchor + LINE_STEPS * offsets[:, None],
        )
        lines = np.concatenate([lines - 1, lines + 1], axis=-1)
        inside = (boxes[:, :2] >= ax.bbox.min).all(1) & (boxes[:, 2:] <= ax.bbox.max).all(1)
        free = np.flatnonzero(inside & ~_overlap(boxes, taken) & ~_overlap(lines, written).any(1))
        text.set_visible(len(free) > 0)
        if len(free):
            text.set_position(offsets[free[0]] / per_point)
            taken, written = np.vstack([taken, boxes[free[0]], lines[free[0]]]), np.vstack([written, boxes[free[0]]])


def _overlap(boxes: Array, others: Array) -> Array:
    return ((boxes[..., None, :2] < others[:, 2:]) & (boxes[..., None, 2:] > others[:, :2])).all(-1).any(-1)
