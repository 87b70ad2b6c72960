"""Size, power and speed of the region tests.

    python benchmarks/regions.py [--data FOLDER] [PART ...]

Sections have 3,025 spots and two regions of equal size. `speed` needs R with glmmTMB. With `--data`, the fields fitted
to xenium_breast_crop.h5ad join the grid, and `blocks` runs the niche analysis on it.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import statsmodels.api as sm
import torch
from shapes import seconds
from threadpoolctl import threadpool_limits

import spide_scverse as spide

SPOTS, WIDTH = 55**2, 5400
# The field's variance, and its range as a share of the section's width.
GRID = [(0, 0.01), (0.25, 0.01), (0.25, 0.025), (0.25, 0.05), (1, 0.01), (1, 0.025), (1, 0.05)]
SECTIONS, GENES, GLMM_GENES, PLANTED = 10, 1000, 40, 20
GLMMTMB = """
spots <- read.csv(commandArgs(TRUE)[1])
spots$position <- glmmTMB::numFactor(spots$x / 200, spots$y / 200)
model <- count ~ region + offset(log(size)) + exp(position + 0 | section)
cat(system.time(glmmTMB::glmmTMB(model, spots, glmmTMB::nbinom2))[["elapsed"]])
"""


def section(variance, reach, n_cells=SPOTS, **arguments):
    field = {"spatial_field": variance**0.5, "field_range": reach * WIDTH}
    return spide.datasets.simulate(design="regions", n_cells=n_cells, **field, **arguments)


def regions(adata, **arguments):
    spide.tl.regions(adata, **{"groupby": "region", "library_key": "section", "progress": False} | arguments)
    return spide.get.results(adata, test="regions").astype({"gene": str}).set_index("gene")


def wilcoxon(adata):
    adata = adata.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.tl.rank_genes_groups(adata, "region", method="wilcoxon")
    return sc.get.rank_genes_groups_df(adata, "region_1").set_index("names")["pvals"]


def xenium(args):
    return ad.read_h5ad(args.data / "xenium_breast_crop.h5ad")


def xenium_fields(args):
    """The quartiles of the genes' fields, adjusted for cell type, with its halves as regions."""
    adata = xenium(args)
    adata.obs["region"] = adata.obsm["spatial"][:, 0] > np.median(adata.obsm["spatial"][:, 0])
    fits = regions(adata, method="glmm", covariates="cell_type", min_counts=500)
    fits["field_range"] /= np.ptp(adata.obsm["spatial"], axis=0).mean()
    return list(fits[["field_variance", "field_range"]].quantile([0.25, 0.5, 0.75]).round(3).itertuples(index=False))


def size_and_power(args):
    """Power is at each method's own 5% point, for an effect of about 2.5 standard errors."""
    for variance, reach in GRID + (xenium_fields(args) if args.data else []):
        effect, runs = 2.5 * np.sqrt(0.004 + 4 * variance * min(2 * np.pi * reach**2 * 0.6, 0.04)), []
        for seed in range(SECTIONS):
            adata = section(variance, reach, n_genes=GENES, n_condition=PLANTED, effect=effect, mean_count=1, rng=seed)
            planted = adata.var_names.isin(adata.uns["truth"]["gene"])
            adata.obs["size"] = np.ravel(adata[:, ~planted].X.sum(1))
            some = [*adata.var_names[planted], *adata.var_names[~planted][:GLMM_GENES]]
            pvalues = {
                "score": regions(adata, size_key="size")["pvalue"],
                "wald": regions(adata, size_key="size", method="wald")["pvalue"],
                "glmm": regions(adata, size_key="size", method="glmm", genes=some)["pvalue"],
                "wilcoxon": wilcoxon(adata),
            }
            runs.append(pd.DataFrame(pvalues, adata.var_names).assign(planted=planted))
        pvalues = pd.concat(runs)
        planted = pvalues.pop("planted")
        for method, values in pvalues.items():
            null, other = values[~planted].dropna(), values[planted].dropna()
            yield {
                "variance": variance,
                "range": reach,
                "method": method,
                "null tests": len(null),
                "size, 0.05": (null < 0.05).mean(),
                "size, 0.001": (null < 0.001).mean(),
                "power at equal size": (other < null.quantile(0.05)).mean(),
            }


def defaults(args):
    """The default test where fields reach far along straight borders, and where three bright genes are tripled."""
    variance, reach = xenium_fields(args)[-1] if args.data else GRID[-1]
    null = {"halves of the section": [], "three bright genes": []}
    for seed in range(SECTIONS):
        adata = section(variance, reach, n_genes=GENES, n_condition=0, mean_count=1, rng=seed)
        adata.obs["half"] = adata.obsm["spatial"][:, 0] > WIDTH / 2
        null["halves of the section"].append(regions(adata, groupby="half")["pvalue"])
        adata = section(*GRID[2], n_genes=300, n_condition=0, mean_count=1, rng=seed)
        adata.X, inside = adata.X.toarray(), adata.obs["region"].cat.codes.to_numpy()
        adata.X[:, :3] = np.random.default_rng(seed).poisson(np.outer(adata.X.mean(1) * 3.0**inside, [30] * 3))
        null["three bright genes"].append(regions(adata)["pvalue"].drop(adata.var_names[:3]))
    for case, pvalues in null.items():
        yield {"case": case, "size, 0.05": (pd.concat(pvalues) < 0.05).mean()}


def clusters(_):
    """The score test at the edge of the grid, by the number of clusters."""
    sections = [section(*GRID[-1], n_genes=GENES, n_condition=0, mean_count=1, rng=seed) for seed in range(SECTIONS)]
    for n_blocks in (6, 8, 12, 16, 25):
        null = pd.concat([regions(adata, n_blocks=n_blocks)["pvalue"] for adata in sections])
        yield {"n_blocks": n_blocks, "size, 0.05": (null < 0.05).mean(), "size, 0.001": (null < 0.001).mean()}


def speed(_):
    """Per gene, on one thread."""
    torch.set_num_threads(1)
    with threadpool_limits(1), tempfile.TemporaryDirectory() as folder:
        adata = section(0.25, 0.025, n_cells=5000, n_genes=15_000, mean_count=0.3, rng=0)
        ours = np.median([seconds(regions, adata) for _ in range(3)]) / adata.n_vars
        spide.tl.spatial_blocks(adata, library_key="section")
        design, block = (
            sm.add_constant(adata.obs["region"].cat.codes.to_numpy()),
            adata.obs["spide_block"].cat.codes.to_numpy(),
        )
        family, offset = sm.families.NegativeBinomial(alpha=0.4), np.log(np.ravel(adata.X.sum(1)))
        counts = adata.X[:, :200].toarray().T
        peer = seconds(lambda: [sm.GEE(y, design, block, family=family, offset=offset).fit() for y in counts]) / len(
            counts
        )
        yield {
            "ours": "score, 5,000 spots",
            "ms": 1e3 * ours,
            "peer": "statsmodels GEE",
            "peer's ms": 1e3 * peer,
            "ratio": peer / ours,
        }

        adata = section(0.25, 0.025, n_cells=3000, n_genes=100, mean_count=2, rng=0)
        ours = seconds(regions, adata, method="glmm") / adata.n_vars
        small = section(0.25, 0.025, n_cells=500, n_genes=100, mean_count=2, rng=0)
        x, y = small.obsm["spatial"].T
        spots = small.obs.assign(x=x, y=y, size=np.ravel(small.X.sum(1)), count=small.X[:, 0].toarray().ravel())
        spots.to_csv(f"{folder}/spots.csv")
        peer = float(
            subprocess.check_output(["Rscript", "-e", GLMMTMB.strip().replace("\n", ";"), f"{folder}/spots.csv"])
        )
        yield {
            "ours": "glmm, 3,000 spots",
            "ms": 1e3 * ours,
            "peer": "glmmTMB, 500 spots",
            "peer's ms": 1e3 * peer,
            "ratio": peer / ours,
        }


def blocks(args):
    """The niche analysis of one section, under the block null."""
    if not args.data:
        return
    adata = xenium(args)
    spide.tl.spatial_blocks(adata, library_key="section")
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section")
    spide.tl.fit(adata, sample_key="spide_block", progress=False)
    spide.tl.test(adata)
    spide.tl.calibrate(adata, n=20, rng=0, progress=False)
    for sigma, rows in spide.get.calibration(adata).query("by == 'index_type'").groupby("sigma"):
        yield {
            "sigma": sigma,
            "mean λ": rows["null_lambda"].mean(),
            "lowest type": rows["null_lambda"].min(),
            "highest type": rows["null_lambda"].max(),
            "runs of 20 with calls": rows["runs_with_calls"].iloc[0],
        }


PARTS = {part.__name__: part for part in (size_and_power, defaults, clusters, speed, blocks)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    for name in args.parts or PARTS:
        print(name, pd.DataFrame(PARTS[name](args)).round(4).to_string(index=False), "", sep="\n", flush=True)
