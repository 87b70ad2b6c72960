"""Each patient's part in the error of an estimate, in a byte. Gene sets need no more of the counts than this."""

import numpy as np
import torch
from torch import Tensor

from spide_scverse._arrays import Array

# More patients are summed into so many clusters, which leaves about as many degrees of freedom.
MAX_CLUSTERS = 32
# The first byte is the logarithm of the others' unit, to this base.
BASE = 2**0.25


def pack_errors(errors: Tensor, n_bytes: int) -> Array:
    """From (..., patients) to (..., bytes). With no bytes, nothing is kept."""
    packed, n_patients = errors.new_zeros((*errors.shape[:-1], n_bytes), dtype=torch.int8), errors.shape[-1]
    if n_bytes == 0:
        return packed.cpu().numpy()
    if n_patients >= n_bytes:
        # The errors of an arm sum to zero. With random signs, those of a cluster do not cancel.
        signs = np.random.default_rng(0).choice([-1, 1], (n_patients, 1))
        errors = errors @ errors.new_tensor(np.eye(n_bytes - 1)[np.arange(n_patients) % (n_bytes - 1)] * signs)
    largest = errors.abs().amax(-1, keepdim=True)
    power = (largest / 127).log_().div_(np.log(BASE)).ceil_().nan_to_num_(0).clamp_(-127, 127)
    packed[..., :1], packed[..., 1 : 1 + errors.shape[-1]] = power, (errors * BASE**-power).round_().nan_to_num_(0)
    return packed.cpu().numpy()


def unpack_errors(packed: Array) -> Array:
    """(..., clusters)"""
    return packed[..., 1:] * BASE ** packed[..., :1].astype(np.float32)
