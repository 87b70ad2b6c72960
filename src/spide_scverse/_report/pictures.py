"""The package's own plots, as images inside the page."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import pandas as pd
from anndata import AnnData
from matplotlib import pyplot
from matplotlib.axes import Axes

from spide_scverse import pl

# Twice what a page shows, for fine screens and print.
DPI, SHOWN_DPI = 170, 85
# The longest side, in pixels.
MAX_SIDE = 3000
# Of each test. Ten arms have 45 contrasts.
MAX_MAPS = 6


@dataclass(frozen=True)
class Picture:
    source: str
    width: int


def drawn(plot: Callable[..., Axes], adata: AnnData, **arguments: Any) -> Picture:
    image = BytesIO()
    with pyplot.ioff():
        figure: Any = plot(adata, **arguments).figure
    try:
        size = figure.get_size_inches()
        figure.savefig(image, format="webp", dpi=min(DPI, MAX_SIDE / size.max()), pil_kwargs={"quality": 85})
    finally:
        pyplot.close(figure)
    return Picture(f"data:image/webp;base64,{b64encode(image.getvalue()).decode()}", round(SHOWN_DPI * size[0]))


def inflation(adata: AnnData, key: str, tests: list[str]) -> dict[str, list[Picture]]:
    return {test: [drawn(plot, adata, test=test, key=key) for plot in (pl.lambda_by_celltype, pl.qq)] for test in tests}


def maps(adata: AnnData, key: str, calls: dict[str, pd.DataFrame], fdr: float) -> dict[str, list[Picture]]:
    """For each test of pairs, the contrasts with the most calls."""
    return {
        test: [
            drawn(pl.pairs, adata, test=test, contrast=contrast, fdr=fdr, key=key)
            for contrast in rows["contrast"].astype(str).value_counts().index[:MAX_MAPS]
        ]
        for test, rows in calls.items()
        if len(rows) and "niche_type" in rows and test != "gene_sets"
    }
