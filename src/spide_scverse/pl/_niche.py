import numpy as np
from matplotlib.axes import Axes

from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.sections import read_sections
from spide_scverse._data.stored.current import one_niche
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend
from spide_scverse.pl._panels import Panels, pieces_of
from spide_scverse.pl._rows import Names

SECTIONS = 6


@style.plot(after="tl.niches")
def niche(
    data: Data,
    *,
    niche: str,
    sigma: float | None = None,
    sections: Names = None,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot one niche on the tissue.

    Parameters
    ----------
    sigma
        The bandwidth; by default the middle one.
    sections
        The sections to draw; by default the six with most cells.

    Returns
    -------
    The Axes, with log1p of what `get.niches` returns, or a gradient as it is.

    Examples
    --------
    >>> ax = spide.pl.niche(adata, niche="Tumour", sigma=30)
    """
    adata = resolve_table(data, table_key)
    info, position, sigma, values = one_niche(adata, key, niche, sigma)
    pieces = pieces_of(position, read_sections(adata, info.library_key), sections)
    if sections is None:
        pieces = pieces.loc[pieces["cells"].map(len).nlargest(SECTIONS).index.sort_values()]
    titles = pieces["section"].tolist() if info.library_key else [""] * len(pieces)
    panels = Panels.of(ax, position, pieces["cells"].tolist(), titles)
    shown = np.concatenate(panels.cells)
    known = values[shown[np.isfinite(values[shown])]]
    if len(known) == 0:
        return style.nothing_to_draw(panels.ax, f"These sections have no value of {niche}")
    low, high = known.min(), known.max() if np.ptp(known) else known.min() + 1e-3
    drawn = panels.draw(np.isfinite(values), values, 1.2, marker_size, cmap="viridis", vmin=low, vmax=high)
    panels.colour_bar(drawn, style.scale_of(adata, key, niche), legend)
    style.set_title(panels.ax, style.at_bandwidth(f"{niche} niche", sigma))
    return panels.ax
