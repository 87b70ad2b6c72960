from textwrap import fill

import numpy as np
from matplotlib.axes import Axes

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_share, check_whole
from spide_scverse._data.obs import Data
from spide_scverse._messages import require_known
from spide_scverse.pl import _style as style
from spide_scverse.pl._rows import Names, chosen_rows


@style.plot(after="tl.gene_sets")
def gene_sets(
    data: Data,
    *,
    test: str | None = None,
    contrast: str | None = None,
    index: Names = None,
    niche: Names = None,
    fdr: float = 0.05,
    n: int = 12,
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
        How many rows to draw.

    Returns
    -------
    The Axes, with what `get.results(test="gene_sets")` returns.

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
    top = table.head(n)
    labels = [
        f"{fill(f'{row.gene_set} ({row.n_genes} genes)', 55)}\n{fill(style.describe(row), 55)}"
        for row in top.itertuples()
    ]
    per_row = 0.1 + 0.14 * max(label.count("\n") + 1 for label in labels)
    ax = style.axes(ax, 4.4 + style.width_of(labels), 1.3 + per_row * max(len(top), 2))

    y, called = np.arange(len(top)), top["qvalue"] <= fdr
    colour = np.where(called, np.where(top["estimate"] > 0, style.UP, style.DOWN), "0.6").tolist()
    ax.hlines(y, top["ci_low"], top["ci_high"], colour, linewidth=1.2)
    ax.scatter(top["estimate"], y, s=24, c=colour, zorder=3)
    ax.axvline(0, color="0.3", linewidth=1, zorder=1)
    style.label_rows(ax, labels)
    style.label_rows_beside(ax, [f"q = {qvalue:.2g}" for qvalue in top["qvalue"]])
    ax.set_xlabel("Mean statistic, less that of other genes")
    style.set_title(
        ax, title, "flat response" * (test == "celltype"), "" if called.any() else f"no call at q ≤ {fdr:g}", letters=38
    )
    return ax
