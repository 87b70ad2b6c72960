"""Threads for the steps that are numpy and scipy, which let go of the interpreter while they work."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int) -> Iterator[Result]:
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


def default_threads() -> int:
    """Torch's number, which follows OMP_NUM_THREADS and `torch.set_num_threads`."""
    import torch

    return torch.get_num_threads()
