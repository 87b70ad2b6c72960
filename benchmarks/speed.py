"""Time the analysis beside its peers, on one thread, in nanoseconds per fitted cell and gene.

    pip install ".[benchmark]"
    python benchmarks/speed.py [PART ...]

`spanormpy.polish_nb` is the solver of spiDE's Python port. It gets the same counts and design as our solver, with its
section intercepts absorbed, from the same start: means in proportion to depth. Our runs alternate with the peer's, so
that both meet the same load on the machine. `others` needs R with glmGamPoi.
"""

import argparse
import subprocess
import tempfile
import timeit
from multiprocessing import get_context

import numpy as np
import pandas as pd
import psutil
import torch
from shapes import SHAPES, cohort, seconds
from threadpoolctl import threadpool_limits
from truth import analyse

import spide_scverse as spide
from spide_scverse._arrays import chunks
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.solver import solve_bandwidths
from spide_scverse._data.checks.raw_counts import checked_counts
from spide_scverse._model.settings import Settings
from spide_scverse._run.device import block_size

CPU = torch.device("cpu")
PEER_GENES = 24
PASSES = 3
# The shape, the bandwidths and the repeats.
SCALING = [
    ("standard", (30,), 7),
    ("standard", (10, 30, 50, 70), 5),
    ("100,000 cells", (30,), 3),
    ("1,200 tiny sections", (30,), 5),
]
GLMGAMPOI = """
folder <- commandArgs(TRUE)[1]
read <- function(name) as.matrix(read.csv(file.path(folder, name), header = FALSE))
counts <- read("counts.csv"); design <- read("design.csv"); loadNamespace("glmGamPoi") -> loaded
cat(system.time(glmGamPoi::glm_gp(counts, design, size_factors = FALSE, overdispersion_shrinkage = FALSE))[["elapsed"]])
"""


def fitted_problems(adata):
    """The counts (cells, genes), the columns and the sections of each index type, as they were fitted."""
    niches, dtype = np.log1p(spide.get.niches(adata).to_numpy(float)), checked_counts(adata, None, 1)[0].dtype
    for index_type, fits in spide.get.gene_fits(adata).groupby("index_type", observed=True):
        own = (adata.obs["cell_type"] == index_type) & (np.ravel(adata.X.sum(1)) > 0)
        own = (own & (own.groupby(adata.obs["patient"], observed=True).transform("sum") >= 10)).to_numpy()
        counts = adata.X[own]
        columns = pd.DataFrame(np.column_stack([np.log(counts @ (1 / (np.ravel(counts.mean(0)) + 1))), niches[own]]))
        section = pd.factorize(adata.obs["section"][own])[0]
        columns -= columns.groupby(section).transform("mean")
        counts = counts[:, adata.var_names.isin(fits["gene"])].toarray()
        yield counts.astype(dtype), columns.to_numpy(), section


def our_solver(counts, columns, section):
    design = CellDesign.of(columns, section, section, CPU)
    for genes in chunks(counts.shape[1], block_size(len(counts), CPU)):
        block, histogram = Block.of(design, counts[:, genes]), Histogram.of(counts[:, genes])
        solve_bandwidths([block], histogram, Settings.max_iter, Settings.tol, columns.shape[1] - 1)


def polish_nb(counts, columns, section):
    """Its seconds, without the setting up."""
    import spanormpy

    counts, indicators = counts.T.astype(float), np.eye(section.max() + 1)[section]
    design = np.hstack([columns, indicators])
    is_intercept = np.arange(design.shape[1]) >= columns.shape[1]
    start = np.zeros((len(counts), design.shape[1]))
    start[:, 0] = 1
    start[:, is_intercept] = np.log((counts @ indicators + 0.1) / (np.exp(columns[:, 0]) @ indicators))
    return seconds(spanormpy.polish_nb, counts, design, start, 0.3, absorb=is_intercept, start_cols=is_intercept)


def side_by_side(shape, peer_genes=None):
    """With `peer_genes`, the solvers take three index types, and the peer only so many genes of each."""
    adata = analyse(cohort(shape), device="cpu")
    problems = list(fitted_problems(adata))
    size, whole, ours, peer = sum(counts.size for counts, *_ in problems), [], [], []
    if peer_genes:
        problems = [problems[i] for i in np.linspace(0, len(problems) - 1, 3).astype(int)]
    for counts, *design in problems:
        some = counts[:, :: max(counts.shape[1] // (peer_genes or counts.shape[1]), 1)]
        peer.append(polish_nb(some, *design) / some.size)
        ours.append(seconds(our_solver, counts, *design) / counts.size)
        whole.append(seconds(analyse, adata, device="cpu") / size)
    ours, peer = (1e9 * np.average(times, weights=[counts.size for counts, *_ in problems]) for times in (ours, peer))
    return {
        "shape": shape,
        "seconds": np.mean(whole) * size,
        "analysis": 1e9 * np.mean(whole),
        "solver": ours,
        "polish_nb": peer,
        "over solver": peer / ours,
        "over analysis": peer / 1e9 / np.mean(whole),
    }


def shapes():
    rows = [side_by_side("standard"), *(side_by_side(shape, PEER_GENES) for shape in list(SHAPES)[1:-1])]
    return [*rows, {"shape": "geometric mean", **np.exp(np.log(pd.DataFrame(rows).set_index("shape")).mean())}]


def others():
    """PACE's model beside our whole analysis, on 100 genes; glmGamPoi beside our solver, on one index type."""
    import pace

    adata = cohort("standard")[:, :100].copy()
    ours = min(seconds(analyse, adata, device="cpu") for _ in range(2))
    peer = seconds(pace.pace_model, adata, cell_type="cell_type", image="section", condition="condition")
    yield {"peer": "pace_model", "our seconds": ours, "its seconds": peer, "ratio": peer / ours}

    counts, columns, section = list(fitted_problems(analyse(cohort("standard"), device="cpu")))[3]
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/counts.csv", counts.T, "%d", ",")
        np.savetxt(f"{folder}/design.csv", np.hstack([columns, np.eye(section.max() + 1)[section]]), delimiter=",")
        peer = float(subprocess.check_output(["Rscript", "-e", GLMGAMPOI.strip().replace("\n", ";"), folder]))
    ours = seconds(our_solver, counts, columns, section)
    yield {"peer": "glm_gp", "our seconds": ours, "its seconds": peer, "ratio": peer / ours}


def arithmetic():
    """A pass's matrix products at the best rate that torch reaches here, with one exponential and one logarithm."""
    square, cached = torch.rand(1024, 1024), torch.rand(2**15)
    per_flop = min(timeit.repeat(lambda: square @ square, number=1)) / (2 * 1024**3)
    functions = min(timeit.repeat(lambda: cached.exp2().log1p_(), number=100)) / (100 * len(cached))
    slopes = 1 + SHAPES["standard"][1]["n_types"]
    flops = 2 * (slopes + 2 * (slopes + 1) + slopes * (slopes + 1) / 2)
    yield {"GFLOPS": 1e-9 / per_flop, f"{PASSES} passes": 1e9 * PASSES * (flops * per_flop + functions)}


def repeat_analysis(shape, sigma, running):
    """Load the other core with the same work."""
    torch.set_num_threads(1)
    adata = cohort(shape)
    with threadpool_limits(1):
        while True:
            analyse(adata, sigma, device="cpu")
            running.set()


def scaling():
    """Median seconds and ratios. What two separate processes gain over one is the most that two threads could."""
    for shape, sigma, repeats in SCALING:
        adata, times, spawn = analyse(cohort(shape), device="cpu"), [], get_context("spawn")
        running = spawn.Event()
        other = spawn.Process(target=repeat_analysis, args=(shape, sigma, running), daemon=True)
        other.start()
        running.wait()
        for _ in range(repeats):
            beside = seconds(analyse, adata, sigma, device="cpu")
            psutil.Process(other.pid).suspend()
            one = seconds(analyse, adata, sigma, device="cpu")
            torch.set_num_threads(2)
            two = seconds(analyse, adata, sigma, device="cpu")
            torch.set_num_threads(1)
            narrow = seconds(analyse, adata, device="cpu") if len(sigma) > 1 else one
            psutil.Process(other.pid).resume()
            times.append((one, one / narrow, one / two, 2 * one / beside))
        other.kill()
        names = ["seconds", "over one bandwidth", "two threads' gain", "two processes' gain"]
        yield {"shape": shape, "bandwidths": len(sigma), **dict(zip(names, np.median(times, 0), strict=True))}


PARTS = {part.__name__: part for part in (shapes, others, arithmetic, scaling)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for name in parser.parse_args().parts or PARTS:
            print(name, pd.DataFrame(PARTS[name]()).round(2).to_string(index=False), "", sep="\n", flush=True)
