"""Working memory that each thread keeps, since fresh pages cost more than the arithmetic that is done in them."""

import math
import threading

import numpy as np
import torch
from torch import Tensor

_kept = threading.local()


def workspace(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """An empty float32 array, which is good until this thread asks for the same name again."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=torch.float32, device=device)
    size, arrays = math.prod(shape), vars(_kept)
    if name not in arrays or len(arrays[name]) < size:
        arrays[name] = np.empty(size, np.float32)
    return torch.from_numpy(arrays[name][:size].reshape(shape))
