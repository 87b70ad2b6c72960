"""Colour patients by their condition."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_hex
from matplotlib.lines import Line2D

from spide_scverse._data.obs import labels
from spide_scverse._data.stored import store
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_colour_bar, add_legend

# Without the palest yellow, in which a thin line is lost.
AMOUNTS = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 128)))


def colour_by_arm(ax: Axes, adata: AnnData, key: str, units: pd.DataFrame, legend: Legend = True) -> pd.DataFrame:
    """The units in order of arm, with a `colour` and a `line` style each. Adds the legend or the colour bar."""
    settings = store.read_fit_info(adata, key).settings
    if settings.condition is None:
        return units.assign(colour=style.DOWN, line="-")
    if is_continuous(adata, key):
        amount = units["condition"].astype(str).astype(float)
        scale = ScalarMappable(Normalize(amount.min(), amount.max()), AMOUNTS)
        label = settings.condition if settings.event is None else f"Excess events ({settings.event})"
        add_colour_bar(ax, scale, label, legend)
        colour = [to_hex(rgba) for rgba in scale.to_rgba(amount.to_numpy())]
        return units.assign(colour=colour, line="-").loc[amount.sort_values().index]

    levels = labels(adata, settings.condition, "condition").categories.tolist()
    colours = style.colours(adata, settings.condition, levels)
    group: Any = units["group"].cat.codes if "group" in units else 0
    units = units.assign(order=[levels.index(level) for level in units["condition"]], kind=group)
    units = units.sort_values(["kind", "order"], kind="stable")
    units = units.assign(
        colour=[colours[level] for level in units["condition"]],
        line=[["-", "--", ":", "-."][k % 4] for k in units["kind"]],
    )
    handles = []
    for arm in units.drop_duplicates(["kind", "order"]).to_dict("records"):
        name = f"{arm['condition']}, {arm['group']}" if "group" in units else str(arm["condition"])
        handles.append(Line2D([], [], color=arm["colour"], ls=arm["line"], lw=style.line(ax, 1), label=name))
    add_legend(ax, handles, legend)
    return units


def is_continuous(adata: AnnData, key: str) -> bool:
    """Whether the condition is an amount or survival, and so has no arms."""
    has_condition = store.read_fit_info(adata, key).settings.condition is not None
    return has_condition and not store.read_fit(adata, key).contrasts["has_arms"].any()
