"""The one scheduler: blocks of counts, read in batches and worked on by threads or by a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar
from uuid import uuid4

import numpy as np
import torch
from tqdm import tqdm

from spide_scverse._arrays import Array, members
from spide_scverse._model.settings import Resources
from spide_scverse._run.device import CUDA_THREADS, full_precision
from spide_scverse._run.threads import torch_threads

# Few passes over counts on disk, in a modest share of a laptop's memory.
BYTES_PER_READ = 2**29
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
Result = TypeVar("Result")


class Source(Protocol):
    """Where the tasks' counts come from."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def is_lazy(self) -> bool:
        """Whether a copy of the source carries no counts, only the way to them."""

    def read(self, selections: Sequence[tuple[Array, Array]]) -> list[Array]:
        """The dense counts of each (cells, genes), in one pass. Genes ascend through selections of the same cells."""


@dataclass(frozen=True)
class Task(Generic[Result]):
    """`work(context, counts)`, for the counts of some cells and genes. All of it must be picklable."""

    cells: Array
    genes: Array
    work: Callable[[Any, Array], Result]
    context: Any  # what many tasks share, and a cluster is sent once
    totals: Array | None = None  # (genes,): what the absolute counts must add up to when a worker reads them

    @property
    def size(self) -> int:
        return len(self.cells) * len(self.genes)


def progress_bar(name: str, size: int, resources: Resources) -> tqdm:
    return tqdm(desc=name, total=size, disable=not resources.progress, bar_format=BAR_FORMAT, leave=False)


def run_tasks(source: Source, tasks: list[Task[Result]], resources: Resources, bar: tqdm) -> Iterator[Result]:
    """The tasks' results, in order."""
    n_bytes = np.cumsum([task.size for task in tasks], dtype=int) * source.dtype.itemsize
    batches = [[tasks[i] for i in numbers] for numbers in members(n_bytes // BYTES_PER_READ) if len(numbers)]
    rounds = (_on_threads if resources.client is None else _on_cluster)(source, batches, resources)
    for started in rounds:
        for task, future in started:
            future.add_done_callback(lambda _, size=task.size: bar.update(size))
        while started:
            yield started.pop(0)[1].result()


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
        jobs = map(delayed(_work), (held(t.work) for t in tasks), (contexts[id(t.context)] for t in tasks), counts)
        return list(zip(tasks, resources.client.compute(list(jobs)), strict=True))

    contexts, lazy = {id(task.context): held(task.context) for task in chain(*batches)}, held(source)
    if source.is_lazy:
        reads = (
            delayed(_read, nout=len(batch))(lazy, held(_selections(batch)), held([task.totals for task in batch]))
            for batch in batches
        )
        yield start(list(chain(*batches)), chain(*reads))
    else:
        # Counts that are read here go a batch at a time, so that they are never all in memory.
        yield from (start(batch, map(held, source.read(_selections(batch)))) for batch in batches)


def _selections(batch: list[Task[Any]]) -> list[tuple[Array, Array]]:
    return [(task.cells, task.genes) for task in batch]


def _read(source: Source, selections: list[tuple[Array, Array]], totals: list[Array | None]) -> list[Array]:
    """On a worker. Zarr reads a store that is not there as zeros."""
    blocks = source.read(selections)
    for block, expected in zip(blocks, totals, strict=True):
        if expected is not None and not np.allclose(abs(block).sum(0, float), expected, 1e-5):
            raise ValueError(
                "A Dask worker read other counts than this process did, so it does not see the same store. Open the "
                "store by an absolute path on a file system that all the workers share, or load the counts into memory."
            )
    return blocks


def _work(work: Callable[[Any, Array], Result], context: Any, counts: Array) -> Result:
    with torch.inference_mode(), full_precision():
        return work(context, counts)
