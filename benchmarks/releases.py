"""Time the whole analysis beside that of another checkout, on one thread, in alternating runs.

git worktree add ../other COMMIT
OMP_NUM_THREADS=1 python benchmarks/releases.py ../other/src [--sigma S ...] [SHAPE ...]
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

# Short analyses are repeated until they have taken so long, up to so many times.
SECONDS, REPEATS = 50, 15


def use(source):
    sys.path[:0] = source


def timed(adata, sigma):
    from shapes import seconds
    from truth import analyse

    return seconds(analyse, adata, sigma, device="cpu")


if __name__ == "__main__":
    from shapes import SHAPES, cohort

    import spide_scverse as spide

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("shapes", nargs="*", help="; ".join(SHAPES))
    parser.add_argument("--sigma", nargs="+", type=float, default=[30])
    args = parser.parse_args()
    both = [ProcessPoolExecutor(1, get_context("spawn"), use, (source,)) for source in ([args.source], [])]
    for process in both:
        process.submit(timed, spide.datasets.simulate(rng=0), args.sigma).result()
    for shape in args.shapes or list(SHAPES)[:-1]:
        adata, times = cohort(shape), []
        while np.sum(times) < SECONDS and len(times) < REPEATS:
            times.append([process.submit(timed, adata, args.sigma).result() for process in both])
        other, ours = np.median(times, 0)
        print(f"{shape}: {other:.2f} s there, {ours:.2f} s here, {other / ours:.2f} times as fast", flush=True)
