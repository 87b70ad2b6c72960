"""The one scheduler: blocks of genes, read in batches and worked on by threads or by a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar
from uuid import uuid4

import numpy as np
import torch
from tqdm import tqdm

from spide_scverse._arrays import Array, chunks, members
from spide_scverse._cells.survey import Counts
from spide_scverse._fit.cohort import Cohort, Resources, Settings
from spide_scverse._fit.context import Context, Genes
from spide_scverse._fit.plan import IndexPlan, Plan
from spide_scverse._fit.workers import block_size, shrinking_blocks, threads

BYTES_PER_READ = 2**29
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
Result = TypeVar("Result")
Made = TypeVar("Made")


@dataclass(frozen=True)
class Task(Generic[Result]):
    """Work on some genes of an index type. The work must be picklable."""

    index: int
    genes: Array
    work: Callable[[Context, Genes], Result]


class Scheduler:
    def __init__(self, cohort: Cohort, plan: Plan, settings: Settings, resources: Resources) -> None:
        self.cohort, self.plan, self.resources = cohort, plan, resources
        self.contexts = [_context(cohort, index, settings, resources) for index in plan.index]

    def blocks(self, index: int, genes: Array, work: Callable[[Context, Genes], Result]) -> list[Task[Result]]:
        return [Task(index, genes[part], work) for part in chunks(len(genes), self.contexts[index].block_size)]

    def progress(self, name: str, genes: Sequence[Array]) -> tqdm:
        """A bar for the work on these genes of each index type."""
        total = sum(len(index.cells.rows) * len(some) for index, some in zip(self.plan.index, genes, strict=True))
        return tqdm(desc=name, total=total, disable=not self.resources.progress, bar_format=BAR_FORMAT, leave=False)

    def map(self, tasks: list[Task[Result]], bar: tqdm | None = None) -> Iterator[Result]:
        """The tasks' results, in order."""
        return self.map_then(lambda _, result: result, tasks, bar)

    def map_then(
        self, then: Callable[[int, Result], Made], tasks: list[Task[Result]], bar: tqdm | None = None
    ) -> Iterator[Made]:
        """What `then` makes of each task's index type and result. It runs in this process, while other tasks go on."""
        batches = [[tasks[i] for i in numbers] for numbers in reads(self.cohort.counts, map(self._size, tasks))]
        bar = tqdm(disable=True) if bar is None else bar
        if self.resources.client is None:
            return self._on_threads(then, batches, bar)
        return map(then, (task.index for task in tasks), self._on_cluster(batches, bar))

    def _counted(self, future: Any, task: Task[Any], bar: tqdm) -> Any:
        """Tasks finish out of order, and the bar follows them as they do."""
        future.add_done_callback(lambda _: bar.update(self._size(task)))
        return future

    def _size(self, task: Task[Any]) -> int:
        return len(self.plan.index[task.index].cells.rows) * len(task.genes)

    def _selections(self, batch: list[Task[Result]]) -> list[tuple[Array, Array]]:
        return [(self.plan.index[task.index].cells.rows, task.genes) for task in batch]

    def _about(self, task: Task[Any]) -> tuple[Array, Array]:
        """The fields of `Genes` beside the counts."""
        units = self.plan.index[task.index].cells.units
        return self.plan.profile[..., task.genes][units], self.plan.measured[:, task.genes][units]

    def _totals(self, batch: list[Task[Result]]) -> list[Array]:
        return [self.plan.index[task.index].totals[task.genes] for task in batch]

    def _on_threads(
        self, then: Callable[[int, Result], Made], batches: list[list[Task[Result]]], bar: tqdm
    ) -> Iterator[Made]:
        def job(task: Task[Result], piece: Array) -> Made:
            return then(task.index, _work(task.work, self.contexts[task.index], piece, self._about(task)))

        with threads(self.resources) as workers:
            for batch in batches:
                counts, futures = self.cohort.counts.read(self._selections(batch)), {}
                for i, task in sorted(enumerate(batch), key=lambda pair: -self._size(pair[1])):
                    futures[i] = self._counted(workers.submit(job, task, counts[i]), task, bar)
                del counts
                yield from (futures.pop(i).result() for i in range(len(batch)))

    def _on_cluster(self, batches: list[list[Task[Result]]], bar: tqdm) -> Iterator[Result]:
        """Nothing is scattered, so the cluster can redo whatever a dead worker held."""
        from dask import delayed

        def held(value: Any) -> Any:
            return delayed(value, name=f"input-{uuid4()}", traverse=False)

        def job(task: Task[Result], piece: Any) -> Any:
            return delayed(_work)(held(task.work), contexts[task.index], piece, held(self._about(task)))

        counts, contexts = self.cohort.counts, [held(context) for context in self.contexts]
        if counts.is_lazy:
            source = held(counts)
            read = [
                delayed(_read, nout=len(batch))(source, held(self._selections(batch)), held(self._totals(batch)))
                for batch in batches
            ]
            rounds: Iterable[Iterable[Any]] = [map(job, chain(*batches), chain(*read))]
        else:
            # Counts that are read here go a batch at a time, so that they are never all in memory.
            rounds = (map(job, batch, map(held, counts.read(self._selections(batch)))) for batch in batches)
        tasks = chain(*batches)
        for jobs in rounds:
            futures = [self._counted(future, next(tasks), bar) for future in self.resources.client.compute(list(jobs))]
            while futures:
                yield futures.pop(0).result()


def reads(counts: Counts, sizes: Iterable[int]) -> list[Array]:
    """Which blocks of so many counts to read together."""
    n_bytes = np.cumsum(list(sizes), dtype=int) * counts.dtype.itemsize
    return [numbers for numbers in members(n_bytes // BYTES_PER_READ) if len(numbers)]


def _context(cohort: Cohort, index: IndexPlan, settings: Settings, resources: Resources) -> Context:
    cells, device = index.cells, torch.device(resources.device)
    n_columns = cells.nuisance.shape[1] + len(cohort.niches)
    elements_per_gene = len(cells.rows) + (int(cells.stratum[-1]) + 1) * n_columns**2
    # A cluster's free memory is not known here.
    size = resources.block_size or block_size(elements_per_gene, torch.device("cpu") if resources.client else device)
    return Context(cells, cohort.study, settings, device, size, cohort.is_normalised)


def _read(counts: Counts, selections: list[tuple[Array, Array]], totals: list[Array]) -> list[Array]:
    """On a worker. Zarr reads a store that is not there as zeros."""
    blocks = counts.read(selections)
    if not all(np.allclose(abs(block).sum(0, float), total, 1e-5) for block, total in zip(blocks, totals, strict=True)):
        raise ValueError(
            "A Dask worker read other counts than this process did, so it does not see the same store. Open the store "
            "by an absolute path on a file system that all the workers share, or load the counts into memory."
        )
    return blocks


def _work(
    work: Callable[[Context, Genes], Result], context: Context, counts: Array, about: tuple[Array, Array]
) -> Result:
    return shrinking_blocks(work, context, Genes(counts, *about))
