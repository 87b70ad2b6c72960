"""Draw every plot of a stored analysis in figures of 2 × 3 panels, 7.2 inches wide at 7 pt, to be looked at.

python benchmarks/figures.py analysed.h5ad folder
"""

import sys
from functools import partial
from itertools import batched
from pathlib import Path

import anndata
from matplotlib import pyplot

from spide_scverse import get, pl, tl

if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    adata = anndata.read_h5ad(source)
    tl.gene_sets(adata, net={"The first third": adata.var_names[: adata.n_vars // 3]}, progress=False)
    tl.sensitivity(adata, progress=False)
    row = get.results(adata).query("~leak_suspect").iloc[0]
    top = {"gene": row["gene"], "index": row["index_type"], "niche": row["niche_type"]}
    arguments = dict.fromkeys(["gradient", "slopes", "spatial", "triplet"], top) | {"niche": {"niche": top["niche"]}}
    plots = [partial(getattr(pl, name), **arguments.get(name, {})) for name in pl.__all__]
    plots.append(partial(pl.triplet, **top, adjusted=False))

    pyplot.rcParams["font.size"] = 7
    folder.mkdir(parents=True, exist_ok=True)
    for number, six in enumerate(batched(plots, 6, strict=False), 1):
        figure, axes = pyplot.subplots(2, 3, figsize=(7.2, 5), layout="constrained")
        for plot, ax in zip(six, axes.flat, strict=False):
            plot(adata, ax=ax)
        figure.savefig(folder / f"{source.stem}_{number}.png", dpi=200)
