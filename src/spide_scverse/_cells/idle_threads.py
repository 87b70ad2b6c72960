"""Let a pool's idle threads help with a block, so that one large cell type does not leave them waiting."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
_own = threading.local()


def take_help_from(pool: Executor) -> None:
    """For the calling thread, which is one of the pool's."""
    _own.pool = pool


def map_with_help(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """This thread works through the items, and any thread of its pool with nothing else to do takes some."""
    if not hasattr(_own, "pool"):
        return list(map(function, items))
    jobs: deque[tuple[Future[Result], Callable[[], Result]]] = deque((Future(), partial(function, x)) for x in items)
    futures = [future for future, _ in jobs]
    for _ in futures[1:]:
        _own.pool.submit(_work_through, jobs)
    _work_through(jobs)
    return [future.result() for future in futures]


@torch.inference_mode()
def _work_through(jobs: deque[tuple[Future[Any], Callable[[], Any]]]) -> None:
    with suppress(IndexError):
        while True:
            future, job = jobs.popleft()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
