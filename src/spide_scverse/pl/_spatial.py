import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from spide_scverse._data.expression import read_expression
from spide_scverse._data.obs import Data, labels, resolve_table, text
from spide_scverse._data.sections import read_sections
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import current_fit, described_niche, one_niche
from spide_scverse._messages import require_known
from spide_scverse.pl import _style as style
from spide_scverse.pl._panels import Panels, pieces_of
from spide_scverse.pl._rows import Names

MAX_ARMS = 6


@style.plot(after="tl.fit")
def spatial(
    data: Data,
    *,
    gene: str,
    index: str,
    niche: str,
    sigma: float | None = None,
    sections: Names = None,
    layer: str | None = None,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot a gene in the index cells, over the contours of a niche, with the arms side by side.

    Parameters
    ----------
    sigma
        The bandwidth; by default the middle one.
    sections
        The sections to draw. By default, each arm's section with most index cells: not the one that shows it best.

    Returns
    -------
    The Axes. The colour is log1p of the counts, scaled to the index cells' median library size.

    Examples
    --------
    >>> ax = spide.pl.spatial(adata, gene="gene_0", index="T cell", niche="Tumour")
    """
    adata = resolve_table(data, table_key)
    settings = current_fit(adata, key).settings
    info, position, sigma, density = one_niche(adata, key, niche, sigma)
    require_known([text(index)], info.types, "index", "the cell types")
    is_index = np.asarray(labels(adata, info.cluster_key, "cluster_key") == text(index))
    pieces = pieces_of(position, read_sections(adata, info.library_key), sections)
    pieces["arm"] = _arms(adata, key, pieces)
    if sections is None:
        pieces["n_cells"] = [np.isfinite(density[rows[is_index[rows]]]).sum() for rows in pieces["cells"]]
        pieces = pieces.loc[pieces.groupby("arm", observed=True)["n_cells"].idxmax()[:MAX_ARMS]]
    shown = np.concatenate(pieces["cells"].tolist())
    if not is_index[shown].any():
        return style.nothing_to_draw(ax, f"These sections have no {index} cells")
    expression = read_expression(adata, text(gene), layer, is_index, settings, np.log1p)

    titles = [
        ", ".join(filter(None, (pd.notna(arm) and arm, info.library_key and section)))
        for arm, section in pieces[["arm", "section"]].to_numpy()
    ]
    panels = Panels.of(ax, position, pieces["cells"].tolist(), titles)
    panels.draw(~is_index, np.zeros(adata.n_obs), 0.4, cmap=ListedColormap(["0.9"]))
    values = expression[shown[is_index[shown]]]
    low, high = min(values.min(), 0), max(np.quantile(values, 0.99), values.max() / 2, 1e-3)
    reds = ListedColormap(colormaps["YlOrRd"](np.linspace(0.15, 1, 128)))
    panels.colour_bar(panels.draw(is_index, expression, 1.2, cmap=reds, vmin=low, vmax=high), f"{gene}, log-normalised")
    known, described = density[shown[np.isfinite(density[shown])]], described_niche(adata, key, niche)
    sparse, dense = np.quantile(known, (0.01, 0.99)) if len(known) else (0, 0)
    levels, widths = np.linspace(sparse, dense, 4)[1:3], np.array([0.6, 1.4])
    if levels[0] < levels[1]:
        panels.contours(density, levels, widths, style.DOWN)
    for level, width in zip(levels, widths, strict=True):
        label = f"niche density {np.expm1(level):.2g}" if described.has_bandwidth else f"at {level:.3g}"
        panels.ax.plot([], [], color=style.DOWN, linewidth=width, label=label)
    style.legend_below(panels.ax, 0, ncols=2)
    style.set_title(panels.ax, style.triplet_title(gene, index, niche, sigma))
    return panels.ax


def _arms(adata: AnnData, key: str, pieces: pd.DataFrame) -> pd.Categorical:
    """Each piece's condition, or no name where it has several or there are no arms."""
    fit, condition = store.read_fit(adata, key), store.read_fit_info(adata, key).settings.condition
    if condition is None or not fit.contrasts["has_arms"].any():
        return pd.Categorical([""] * len(pieces))
    arm = labels(adata, condition, "condition")
    found = [arm[rows].dropna().unique() for rows in pieces["cells"]]
    names = [own[0] if len(own) == 1 else "" if len(own) else None for own in found]
    return pd.Categorical(names, [*arm.categories, ""])
