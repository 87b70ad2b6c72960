import numpy as np
from matplotlib.axes import Axes

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_share, check_whole
from spide_scverse._data.obs import Data
from spide_scverse._messages import require_known
from spide_scverse.pl import _style as style
from spide_scverse.pl._legend import Legend, add_legend, is_narrow
from spide_scverse.pl._rows import Names, chosen_rows

ROWS = 12


@style.plot(after="tl.gene_sets")
def gene_sets(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    index: Names = None,
    niche: Names = None,
    fdr: float = 0.05,
    n: int | None = None,
    marker_size: float | None = None,
    legend: Legend = True,
    ax: Axes | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> Axes:
    """Plot the strongest gene sets, with their intervals. Those that are not calls are grey.

    Parameters
    ----------
    test
        `"condition"`, `"pooled"` or `"celltype"`. By default the first of them that there is.
    index, niche
        Choose among these types only.
    n
        How many rows to draw; by default 12, or as many as have room.

    Returns
    -------
    The Axes, with what `get.results(test="gene_sets")` returns. A set's number of genes follows its name.

    Examples
    --------
    >>> spide.tl.gene_sets(adata, net={"first ten": adata.var_names[:10]})
    >>> ax = spide.pl.gene_sets(adata)
    """
    check_share(fdr=fdr)
    check_whole(1, n=n)
    table = get.results(data, test="gene_sets", table_key=table_key, key=key)
    tests = table["test"].cat.categories
    test = test or ("condition" if "condition" in tests else tests[0])
    require_known([test], tests, "test", "the tests that `tl.gene_sets` ran")
    table, title = chosen_rows(table[table["test"] == test], contrast, index=index, niche=niche)
    if table.empty:
        return style.nothing_to_draw(ax, "No set was tested in these types")
    top = table.head(n or ROWS)
    labels = [f"{row.gene_set} ({row.n_genes})\n{style.describe(row)}" for row in top.itertuples()]
    ax, labels = style.axes_with_rows(ax, labels, 4.4, keep_all=n is not None)
    top = top.head(len(labels))

    y, called, size = np.arange(len(top)), top["qvalue"] <= fdr, style.marker(ax, 0.85, marker_size)
    colour = np.where(called, np.where(top["estimate"] > 0, style.UP, style.DOWN), "0.6").tolist()
    ax.hlines(y, top["ci_low"], top["ci_high"], colour, linewidth=style.line(ax, 0.8))
    ax.scatter(top["estimate"], y, s=size**2, c=colour, linewidths=0, zorder=3)
    style.mark(ax, 0)
    style.label_rows(ax, labels)
    if not is_narrow(ax):
        style.label_rows_beside(ax, [f"q = {qvalue:.2g}" for qvalue in top["qvalue"]])
    if called.any() and not called.all():
        add_legend(ax, [style.symbol(f"q > {fdr:g}", size, "0.6")], legend, beside=False)
    ax.set_xlabel("Mean statistic, less that of other genes")
    style.set_title(
        ax, title, "flat response" * (test == "celltype"), "" if called.any() else f"no call at q ≤ {fdr:g}"
    )
    return ax
