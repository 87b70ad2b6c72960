"""What depends on the hardware: threads, precision and the size of a block."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import TypeVar

import torch

from spide_scverse._cells.idle_threads import take_help_from
from spide_scverse._fit.cohort import Resources
from spide_scverse._fit.context import Context, Genes

MIN_BLOCK_GENES = 8
MAX_BLOCK_GENES = {"cpu": 512, "cuda": 4096}
CPU_BLOCK_ELEMENTS = 2**24
# A block holds its counts, weights and residuals in float32, and needs as much again to work in.
CUDA_BYTES_PER_ELEMENT = 32
CUDA_THREADS = 2
Result = TypeVar("Result")
_lock = threading.Lock()
_precisions_before: list[list[str]] = []


def block_size(elements_per_gene: int, device: torch.device) -> int:
    elements = CPU_BLOCK_ELEMENTS
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        elements = (free - torch.cuda.memory_allocated(device)) // (CUDA_BYTES_PER_ELEMENT * CUDA_THREADS)
    return min(max(elements // elements_per_gene, MIN_BLOCK_GENES), MAX_BLOCK_GENES[device.type])


@contextmanager
def threads(resources: Resources | None = None) -> Iterator[Executor]:
    """Threads that take a block each, which beats sharing one block's small operations between them.

    On a GPU, one prepares its block while the other's runs.
    """
    n_threads = torch.get_num_threads()
    resources = resources or Resources(n_jobs=n_threads)
    n_jobs = resources.n_jobs if resources.device == "cpu" else min(resources.n_jobs, CUDA_THREADS)

    def start() -> None:
        torch.set_num_threads(1)
        if resources.device == "cpu":
            take_help_from(workers)

    workers = ThreadPoolExecutor(n_jobs, initializer=start)
    with _full_precision():
        try:
            yield workers
        finally:
            workers.shutdown(cancel_futures=True)
            torch.set_num_threads(n_threads)


@torch.inference_mode()
def shrinking_blocks(work: Callable[[Context, Genes], Result], context: Context, genes: Genes) -> Result:
    """Do the work, with blocks of half the size each time that the device runs out of memory."""
    with _full_precision(), _on(context.device):
        while True:
            try:
                return work(context, genes)
            except torch.OutOfMemoryError:
                size = min(context.block_size, genes.counts.shape[1])
                if size == 1:
                    raise
            torch.cuda.empty_cache()
            context = replace(context, block_size=size // 2)


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 spoils Hessians. The setting is the whole process's, so the last thread to leave restores it."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _lock:
        _precisions_before.append([backend.fp32_precision for backend in backends])
        for backend in backends:
            backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            for backend, precision in zip(backends, _precisions_before.pop(), strict=True):
                backend.fp32_precision = precision


def _on(device: torch.device) -> AbstractContextManager[object]:
    """Each thread has a current GPU of its own."""
    if device.type != "cuda":
        return nullcontext()
    with _lock:
        _load_linear_algebra(device)
    return torch.cuda.device(device)


@cache
def _load_linear_algebra(device: torch.device) -> None:
    """Torch loads it on first use, and fails if two threads get there together (PyTorch issue 90613)."""
    torch.linalg.inv_ex(torch.ones(1, 1, device=device))
