"""What depends on the hardware: the choice of a GPU, precision, and the size of a block of genes."""

import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import numpy as np
import torch
from numpy.typing import DTypeLike

from spide_scverse._arrays import Array

# Narrower blocks are all overhead, and wider ones gain nothing.
MIN_BLOCK_GENES = 8
MAX_BLOCK_GENES = {"cpu": 512, "cuda": 4096}
# A few hundred MB for each thread.
CPU_BLOCK_ELEMENTS = 2**24
# A block holds its counts, weights and residuals in float32, and needs as much again to work in.
CUDA_BYTES_PER_ELEMENT = 32
# One thread prepares its block while the other's runs.
CUDA_THREADS = 2
_lock = threading.Lock()
_precisions_before: list[list[str]] = []


def local_device(device: str) -> str:
    """The GPU by its number, since other threads do not share the caller's current one."""
    if torch.cuda.is_available():
        number = int(device.partition(":")[2] or torch.cuda.current_device())
        if device != "auto" or _has_kernels(torch.cuda.get_arch_list(), *torch.cuda.get_device_capability(number)):
            return f"cuda:{number}"
    elif device != "auto":
        raise ValueError("torch finds no CUDA device. Install a CUDA build of torch, or pass device='cpu'.")
    return "cpu"


def _has_kernels(architectures: list[str], major: int, minor: int) -> bool:
    """Compiled kernels run on later minor versions, and PTX on any later GPU. ROCm's builds list neither."""
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))]
    return not built or any(n <= 10 * major + minor and (kind == "compute" or n // 10 == major) for kind, n in built)


def block_size(elements_per_gene: int, device: torch.device) -> int:
    elements = CPU_BLOCK_ELEMENTS
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        elements = (free - torch.cuda.memory_allocated(device)) // (CUDA_BYTES_PER_ELEMENT * CUDA_THREADS)
    return min(max(elements // elements_per_gene, MIN_BLOCK_GENES), MAX_BLOCK_GENES[device.type])


def empty_batch(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A large array that is filled once. Numpy would ask for huge pages, which a virtual machine is slow to provide."""
    memory = torch.empty(math.prod(shape) * np.dtype(dtype).itemsize, dtype=torch.uint8)
    return np.ndarray(shape, dtype, memory.numpy().data)


def shrinking_blocks[Result](work: Callable[[int], Result], size: int, device: torch.device) -> Result:
    """Work with blocks of so many genes, and of half as many each time that the device runs out of memory."""
    with _on(device):
        while True:
            try:
                return work(size)
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
            torch.cuda.empty_cache()
            size //= 2


@contextmanager
def full_precision() -> Iterator[None]:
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
