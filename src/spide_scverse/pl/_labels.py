"""Labels that keep clear of each other and of the points."""

from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from spide_scverse._arrays import Array

# In points: the gaps to try between a label and its point, and the room around each.
DISTANCES = (7, 16, 28, 42, 60, 80, 105, 135)
DIRECTIONS = 16
MARGIN = 2
TEXT: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "center", "size": "x-small"}


def label_points(ax: Axes, points: Array, labels: list[str], others: Array) -> None:
    """Put each label at the nearest free place. One that finds none is left out."""
    ax.figure.get_figure(root=True).draw_without_rendering()
    per_point, frame = ax.figure.dpi / 72, ax.get_window_extent()
    taken = [np.append(at - MARGIN * per_point, at + MARGIN * per_point) for at in ax.transData.transform(others)]
    angles = np.linspace(0, 2 * np.pi, DIRECTIONS, endpoint=False)
    for point, label in zip(points, labels, strict=True):
        text = ax.annotate(label, point, (0, 0), **TEXT)
        half, anchor = np.array(text.get_window_extent().size) / 2 + MARGIN * per_point, ax.transData.transform(point)
        text.remove()
        # Outwards first, where a volcano has room.
        for distance, angle in product(DISTANCES, angles + np.pi * (point[0] < 0)):
            direction = np.array([np.cos(angle), np.sin(angle)])
            offset = direction * distance * per_point + half * direction / np.abs(direction).max()
            box, boxes = np.append(anchor + offset - half, anchor + offset + half), np.array(taken)
            inside = (box[:2] >= frame.min).all() and (box[2:] <= frame.max).all()
            if inside and not ((box[:2] < boxes[:, 2:]) & (box[2:] > boxes[:, :2])).all(1).any():
                line = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
                ax.annotate(label, point, offset / per_point, arrowprops=line, **TEXT).set_in_layout(False)
                # The line is taken too, so that no later label lies across it.
                along = anchor + np.linspace(0, 1, 12)[:, None] * offset
                taken += [box, *np.hstack([along - 1, along + 1])]
                break
