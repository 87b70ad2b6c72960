"""The one scheduler: blocks of counts, read in batches and worked on by threads or by a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import methodcaller
from typing import Any, Protocol
from uuid import uuid4

import numpy as np
import torch
from tqdm import tqdm

from spide_scverse._arrays import Array
from spide_scverse._model import Resources
from spide_scverse._run.device import CUDA_THREADS, full_precision
from spide_scverse._run.threads import torch_threads

# Few passes over counts on disk, in a modest share of a laptop's memory.
BYTES_PER_READ = 2**29
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


class Source(Protocol):
    """Where the tasks' counts come from."""

    @property
    def bytes_per_gene(self) -> int: ...

    @property
    def is_lazy(self) -> bool:
        """Whether a copy of the source carries no counts, only the way to them."""

    def read(self, selections: Sequence[tuple[Array, Array]]) -> list[Any]:
        """The counts of each (cells, genes), in one pass."""


@dataclass(frozen=True)
class Task[Result]:
    """`work(context, counts)`, for the counts of some cells and genes. All of it must be picklable."""

    cells: Array
    genes: Array
    work: Callable[[Any, Any], Result]
    context: Any  # what many tasks share, and a cluster is sent once

    @property
    def size(self) -> int:
        return len(self.cells) * len(self.genes)


def progress_bar(name: str, size: int, resources: Resources) -> tqdm:
    return tqdm(desc=name, total=size, disable=not resources.progress, bar_format=BAR_FORMAT, leave=False)


def run_tasks[Result](source: Source, tasks: list[Task[Result]], resources: Resources, bar: tqdm) -> list[Result]:
    """The tasks' results, in order."""
    order = sorted(range(len(tasks)), key=lambda i: tasks[i].genes[0])
    batches = _batches([tasks[i] for i in order], BYTES_PER_READ // source.bytes_per_gene)
    results = []
    for started in (_on_threads if resources.client is None else _on_cluster)(source, batches, resources):
        for task, future in started:
            future.add_done_callback(lambda _, size=task.size: bar.update(size))
        results += [future.result() for _, future in started]
    return [results[i] for i in np.argsort(order)]


def _batches(tasks: list[Task[Any]], n_genes: int) -> list[list[Task[Any]]]:
    """Runs of tasks with so many genes between them, or with at most half as many again as the first has."""
    batches: list[list[Task[Any]]] = []
    genes = np.empty(0, int)
    for task in tasks:
        genes = np.union1d(genes, task.genes)
        if not batches or len(genes) > max(n_genes, 1.5 * len(batches[-1][0].genes)):
            batches.append([])
            genes = task.genes
        batches[-1].append(task)
    return batches


def _on_threads(
    source: Source, batches: list[list[Task[Any]]], resources: Resources
) -> Iterator[list[tuple[Task[Any], Any]]]:
    n_jobs = resources.n_jobs if resources.device == "cpu" else min(resources.n_jobs, CUDA_THREADS)
    with torch_threads(n_jobs) as workers:
        for batch in batches:
            counts, by_size = source.read(_selections(batch)), np.argsort([-task.size for task in batch])
            futures = {i: workers.submit(_work, batch[i].work, batch[i].context, counts[i]) for i in by_size}
            del counts
            yield [(task, futures.pop(i)) for i, task in enumerate(batch)]


def _on_cluster(
    source: Source, batches: list[list[Task[Any]]], resources: Resources
) -> Iterator[list[tuple[Task[Any], Any]]]:
    """Nothing is scattered, so the cluster can redo whatever a dead worker held."""
    from dask import delayed

    def held(value: Any) -> Any:
        return delayed(value, name=f"input-{uuid4()}", traverse=False)

    def start(tasks: list[Task[Any]], counts: Iterable[Any]) -> list[tuple[Task[Any], Any]]:
        jobs = [delayed(_work)(held(t.work), contexts[id(t.context)], c) for t, c in zip(tasks, counts, strict=True)]
        return list(zip(tasks, resources.client.compute(jobs), strict=True))

    contexts, lazy = {id(task.context): held(task.context) for task in chain(*batches)}, held(source)
    if source.is_lazy:
        reads = (delayed(methodcaller("read", _selections(batch)), nout=len(batch))(lazy) for batch in batches)
        yield start(list(chain(*batches)), chain(*reads))
    else:
        # Counts that are read here go a batch at a time, so that they are never all in memory.
        yield from (start(batch, map(held, source.read(_selections(batch)))) for batch in batches)


def _selections(batch: list[Task[Any]]) -> list[tuple[Array, Array]]:
    return [(task.cells, task.genes) for task in batch]


def _work[Result](work: Callable[[Any, Any], Result], context: Any, counts: Any) -> Result:
    with torch.inference_mode(), full_precision():
        return work(context, counts)
