"""The competitive test of a set of genes, with patients as the replicates."""

import numpy as np
from scipy import sparse

from spide_scverse._arrays import Array


def compare_sets(sets: sparse.csr_array, usable: Array, z: Array, errors: Array, df: Array) -> Array:
    """The mean `z` of each set less that of the other genes: its estimate, variance, df and genes (4, sets).

    `sets` is (sets, genes), and `errors` (genes, patients) has each patient's part in each `z`. Averaging those before
    they are squared carries the correlation between genes.
    """
    values = np.where(usable[:, None], np.column_stack([np.ones(len(z)), df, z, errors]), 0)
    inside = sets @ values
    outside, n = values.sum(0) - inside, inside[:, 0]
    difference = inside[:, 2:] / inside[:, :1].clip(1) - outside[:, 2:] / outside[:, :1].clip(1)
    variance = np.einsum("sp,sp->s", difference[:, 1:], difference[:, 1:])
    return np.stack([difference[:, 0], np.where(outside[:, 0] >= n, variance, np.nan), inside[:, 1] / n.clip(1), n])
