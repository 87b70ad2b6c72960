import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from spide_scverse._arrays import Array
from spide_scverse._data.expression import Expression
from spide_scverse._data.obs import Data, labels, resolve_table, text
from spide_scverse._data.sections import read_sections
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import current_fit, described_niche, one_niche
from spide_scverse._data.weights import type_weights
from spide_scverse._messages import require_known
from spide_scverse._model import Niche
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_legend
from spide_scverse.pl._panels import Panels, pieces_of
from spide_scverse.pl._rows import Names, shown_sigma

MAX_ARMS = 6
SHADES = ("#DFECF7", "#B9D6EE")
REDS = ListedColormap(colormaps["YlOrRd"](np.linspace(0.22, 1, 128)))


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
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot a gene in the index cells, among their neighbours, with the arms side by side.

    The cells that make the niche are blue, and the tissue is shaded where the niche is high. A spot's area follows its
    share of the index type.

    Parameters
    ----------
    sections
        The sections to draw. By default, each arm's section with most index cells: not the one that shows it best.

    Returns
    -------
    The Axes. The colour is log1p of the counts, scaled to the index cells' median library size; or the intensity
    as it is. A section with over 30,000 index cells is drawn as the means of pixels, with the niche as contours.
    Of over 30,000 neighbours or other cells, a sample is marked.

    Examples
    --------
    >>> ax = spide.pl.spatial(adata, gene="gene_0", index="T cell", niche="Tumour")
    """
    adata = resolve_table(data, table_key)
    settings = current_fit(adata, key).settings
    info, position, sigma, density = one_niche(adata, key, niche, shown_sigma(adata, key, gene, index, niche, sigma))
    require_known([text(index)], info.types, "index", "the cell types")
    share, described = type_weights(adata, info, text(index)), described_niche(adata, key, niche)
    pieces, is_index = pieces_of(position, read_sections(adata, info.library_key), sections), share > 0
    pieces["arm"] = _arms(adata, key, pieces)
    if sections is None:
        pieces["n_cells"] = [share[rows] @ np.isfinite(density[rows]) for rows in pieces["cells"]]
        pieces = pieces.loc[pieces.groupby("arm", observed=True)["n_cells"].idxmax()[:MAX_ARMS]]
    shown = np.concatenate(pieces["cells"].tolist())
    if not is_index[shown].any():
        return style.nothing_to_draw(ax, f"These sections have no {index} {style.noun(info)}s")
    found = Expression.read(adata, text(gene), layer, settings)
    expression = np.log1p(found.at_median_depth(is_index)) if found.kind == "count" else found.values

    titles = [
        ", ".join(filter(None, (pd.notna(arm) and arm, info.library_key and section)))
        for arm, section in pieces[["arm", "section"]].to_numpy()
    ]
    panels, handles = Panels.of(ax, position, pieces["cells"].tolist(), titles), list[Artist]()
    size = style.marker(panels.ax, 0.7)
    if info.proportions_key is None:
        is_neighbour = sum((type_weights(adata, info, name) for name in described.types), 0 * share) > share
        panels.mark(~is_index & ~is_neighbour, 0.4, marker_size, color="0.8", gid="other")
        if panels.mark(is_neighbour, 0.6, marker_size, color=style.DOWN, gid="neighbours"):
            handles.append(style.symbol(" or ".join(described.types), size, style.DOWN))
        handles.insert(0, style.symbol(str(index), 1.3 * size, REDS(0.5)))
    else:
        handles.append(style.symbol(f"area: share of {index}", 1.3 * size, REDS(0.5)))
    values = expression[shown[is_index[shown]]]
    low, high = min(values.min(), 0), np.quantile(values, 0.99)
    high = max(high, values.max() / 2 * (found.kind == "count")) or values.max() or 1
    drawn = panels.draw(
        share / share[shown].max(),
        expression,
        0.85 if info.proportions_key else 1,
        marker_size,
        cmap=REDS,
        vmin=low,
        vmax=high,
        gid="index",
    )
    panels.colour_bar(drawn, f"{gene}, {'intensity' if found.kind == 'intensity' else 'log-normalised'}", legend)
    add_legend(panels.ax, handles + _shade(panels, density, is_index, described), legend, beside=False, handlelength=1)
    style.set_title(panels.ax, style.triplet_title(gene, index, niche, sigma))
    return panels.ax


def _shade(panels: Panels, density: Array, is_index: Array, niche: Niche) -> list[Artist]:
    """Where the niche is in the upper two thirds of its range."""
    known = density[np.concatenate(panels.cells)]
    known = known[np.isfinite(known)]
    sparse, dense = np.quantile(known, (0.01, 0.99)) if len(known) else (0, 0)
    levels = np.linspace(sparse, dense, 4)[1:3]
    if sparse == dense:
        return []
    panels.shade(density, levels, SHADES, is_index)
    names = [f"niche > {np.expm1(at):.2g}" if niche.has_bandwidth else f"{niche.name} > {at:.3g}" for at in levels]
    return [Patch(facecolor=shade, label=name) for shade, name in zip(SHADES, names, strict=True)]


def _arms(adata: AnnData, key: str, pieces: pd.DataFrame) -> pd.Categorical:
    """Each piece's condition, or no name where it has several or there are no arms."""
    fit, condition = store.read_fit(adata, key), store.read_fit_info(adata, key).settings.condition
    if condition is None or not fit.contrasts["has_arms"].any():
        return pd.Categorical([""] * len(pieces))
    arm = labels(adata, condition, "condition")
    found = [arm[rows].dropna().unique() for rows in pieces["cells"]]
    names = [own[0] if len(own) == 1 else "" if len(own) else None for own in found]
    return pd.Categorical(names, [*arm.categories, ""])
