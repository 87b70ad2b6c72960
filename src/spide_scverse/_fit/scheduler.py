"""The one scheduler: a pilot for what the genes of an index type share, then blocks of genes, then the gather."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from tqdm import tqdm

from spide_scverse._arrays import Array, chunks
from spide_scverse._fit.blocks import Context, Estimates, Genes, estimate_genes, estimate_leak_rates
from spide_scverse._fit.cohort import Cohort, Resources, Settings
from spide_scverse._fit.gather import IndexResult, gather
from spide_scverse._fit.plan import IndexPlan, Plan
from spide_scverse._fit.record import Fit

MAX_BLOCK_GENES = 256
BLOCK_ELEMENTS = 2**25
COUNTS_PER_READ = 2**25
Result = TypeVar("Result")


@dataclass(frozen=True)
class Task:
    index: int
    genes: Array


def run(cohort: Cohort, plan: Plan, settings: Settings, resources: Resources) -> Fit:
    contexts = [make_context(cohort, index, settings, resources) for index in plan.index]

    def pilot(task: Task, genes: Genes) -> IndexResult:
        index, context = plan.index[task.index], contexts[task.index]
        leak_rate = estimate_leak_rates(context, genes[np.searchsorted(task.genes, index.leak_genes)])
        estimates, slope_variance = estimate_genes(context, genes[np.searchsorted(task.genes, index.pilot)], leak_rate)
        return IndexResult(leak_rate, slope_variance, [index.pilot], [estimates])

    def block(task: Task, genes: Genes) -> Estimates:
        shared = results[task.index]
        return estimate_genes(contexts[task.index], genes, shared.leak_rate, shared.slope_variance)[0]

    pilots = [Task(i, np.union1d(index.pilot, index.leak_genes)) for i, index in enumerate(plan.index)]
    blocks = [task for i, index in enumerate(plan.index) for task in _after_pilot(i, index, contexts[i].block_size)]
    work = sum(_size(plan, task) for task in pilots + blocks)
    bar_format = "fit {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with (
        _workers(resources.n_jobs) as workers,
        tqdm(total=work, disable=not resources.progress, bar_format=bar_format, leave=False) as bar,
    ):
        results = _map(pilot, pilots, cohort, plan, workers, bar.update)
        for task, estimates in zip(blocks, _map(block, blocks, cohort, plan, workers, bar.update), strict=True):
            results[task.index].genes.append(task.genes)
            results[task.index].estimates.append(estimates)
    return gather(cohort, plan, settings, results)


def make_context(cohort: Cohort, index: IndexPlan, settings: Settings, resources: Resources) -> Context:
    cells = index.cells
    n_columns = cells.nuisance.shape[1] + len(cohort.niches)
    elements_per_gene = len(cells.rows) + (int(cells.stratum[-1]) + 1) * n_columns**2
    block_size = resources.block_size or min(max(BLOCK_ELEMENTS // elements_per_gene, 8), MAX_BLOCK_GENES)
    return Context(cells, cohort.study, settings, torch.device(resources.device), block_size)


def read_genes(cohort: Cohort, plan: Plan, tasks: Sequence[Task]) -> list[Genes]:
    """The counts and leakage profiles of several tasks, in one pass over the matrix."""
    cells = [plan.index[task.index].cells for task in tasks]
    counts = cohort.counts.read([(of.rows, task.genes) for of, task in zip(cells, tasks, strict=True)])
    return [
        Genes(matrix, plan.profile[..., task.genes][of.units])
        for matrix, of, task in zip(counts, cells, tasks, strict=True)
    ]


def _after_pilot(number: int, index: IndexPlan, block_size: int) -> list[Task]:
    genes = np.setdiff1d(index.reported, index.pilot)
    return [Task(number, genes[part]) for part in chunks(len(genes), block_size)]


def _size(plan: Plan, task: Task) -> int:
    return len(plan.index[task.index].cells.rows) * len(task.genes)


@contextmanager
def _workers(n_jobs: int | None) -> Iterator[Executor]:
    """Threads that take a block each, which beats sharing one block's small operations between them."""
    before = torch.get_num_threads()
    workers = ThreadPoolExecutor(n_jobs or before, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield workers
    finally:
        workers.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


def _map(
    function: Callable[[Task, Genes], Result],
    tasks: list[Task],
    cohort: Cohort,
    plan: Plan,
    workers: Executor,
    advance: Callable[[int], object],
) -> list[Result]:
    """Run the tasks, reading as many at a time as memory allows."""
    counts_so_far = np.cumsum([plan.index[task.index].detected[task.genes].sum() for task in tasks], dtype=int)
    results: dict[int, Result] = {}
    for read in np.unique(counts_so_far // COUNTS_PER_READ):
        numbers = sorted(
            np.flatnonzero(counts_so_far // COUNTS_PER_READ == read).tolist(), key=lambda i: -_size(plan, tasks[i])
        )
        batch = [tasks[i] for i in numbers]
        for i, result in zip(numbers, workers.map(function, batch, read_genes(cohort, plan, batch)), strict=True):
            results[i] = result
            advance(_size(plan, tasks[i]))
    return [results[i] for i in range(len(tasks))]
