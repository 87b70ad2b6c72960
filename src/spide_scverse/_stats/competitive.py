"""The competitive test of a set of genes, with patients as the replicates."""

import numpy as np
import torch
from scipy import sparse
from torch.nn.functional import embedding_bag

from spide_scverse._arrays import Array


def compare_sets(sets: sparse.csr_array, usable: Array, z: Array, errors: Array, df: Array) -> Array:
    """The mean `z` of each set less that of the other genes: its estimate, variance, df and genes (4, sets).

    `sets` (sets, genes) stores only ones, and `errors` (genes, patients) has each patient's part in each `z`.
    Averaging those before they are squared carries the correlation between genes. Where genes differ by more than
    their errors, that spread is added, so that one strong gene does not carry a set.
    """
    values = np.where(usable[:, None], np.column_stack([np.ones(len(z)), df, z, errors]), 0)
    genes, starts, by_gene = map(torch.from_numpy, (sets.indices, sets.indptr[:-1], values.astype(sets.dtype)))
    inside = embedding_bag(genes, by_gene, starts, mode="sum").double().numpy()
    outside = values.sum(0) - inside
    n, n_outside = inside[:, 0].clip(1), outside[:, 0].clip(1)
    difference = inside[:, 2:] / n[:, None] - outside[:, 2:] / n_outside[:, None]
    share = 1 / n + 1 / n_outside
    sandwich = np.einsum("sp,sp->s", difference[:, 1:], difference[:, 1:])

    squares = values[:, 2:].var(0, where=usable[:, None] | ~usable.any()) * usable.sum()
    excess = squares[0] - squares[1:].sum() - (difference[:, 0] ** 2 - sandwich) / share
    spread = excess.clip(0) / (n + n_outside - 2).clip(1) * share
    variance = np.where((outside[:, 0] >= n) & (sandwich > 0), sandwich + spread, np.nan)
    df = variance**2 / (sandwich**2 / (inside[:, 1] / n).clip(1) + spread**2 / (n - 1).clip(1))
    return np.stack([difference[:, 0], variance, df, inside[:, 0]])
