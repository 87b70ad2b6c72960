"""Threads, which gain where numpy, scipy and torch let go of the interpreter."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

# With fewer, the calls are too short to let go for long.
MIN_ROWS_FOR_A_THREAD = 1000


def in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int
) -> Iterator[Result]:
    """Like `map`. Unlike an executor's, it draws items only a little ahead, so they need not all fit in memory."""
    if n_jobs == 1:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(n_jobs) as workers:
        for item in items:
            pending.append(workers.submit(function, item))
            if len(pending) > n_jobs:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def largest_first[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], n_jobs: int, size: Callable[[Any], int] = len
) -> list[Result]:
    """The results in the items' order. Small items share one thread: in several, they only fight for the lock."""
    order = sorted(range(len(items)), key=lambda i: -size(items[i]))
    n_large = sum(size(item) >= MIN_ROWS_FOR_A_THREAD for item in items)
    batches = [order[n_large:], *([i] for i in order[:n_large])]
    with torch_threads(n_jobs) as workers:
        done = workers.map(lambda batch: [(i, function(items[i])) for i in batch], batches)
        results = dict(chain.from_iterable(done))
    return [results[i] for i in range(len(items))]


@contextmanager
def torch_threads(n_jobs: int | None = None) -> Iterator[Executor]:
    """Threads that take an item each, which beats sharing one item's small operations between them."""
    n_before = torch.get_num_threads()
    workers = ThreadPoolExecutor(n_jobs or n_before, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield workers
    finally:
        workers.shutdown(cancel_futures=True)
        torch.set_num_threads(n_before)


def default_threads() -> int:
    """Torch's number, which follows OMP_NUM_THREADS and `torch.set_num_threads`."""
    return torch.get_num_threads()
