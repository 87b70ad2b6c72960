"""Newton's method for the negative binomial dispersion ψ, where Var = μ + ψμ².

This is a few numbers per gene, so it is numpy on any device: a small call to torch costs several times as much.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from spide_scverse._arrays import Array, chunks

# A table of so many counts per gene, and so many counts at a time, fit a CPU's cache.
SMALL_COUNTS = 1024
TALLY_ELEMENTS = 2**19
# Beyond these, the likelihood is flat.
MIN_DISPERSION = 1e-3
MAX_DISPERSION = 1e3


@dataclass(frozen=True)
class Histogram:
    """How often each gene has each non-zero count, which is all that the gamma-function terms depend on."""

    gene: Array
    count: Array
    frequency: Array
    n_genes: int
    n_cells: int

    @classmethod
    def of(cls, counts: Array) -> Self:
        """From counts (cells, genes). Small ones are tallied, and the few large ones sorted."""
        n_cells, n_genes = counts.shape
        if counts.dtype.kind == "f" and (counts != np.floor(counts)).any():
            return cls._of_fractions(counts)
        n_small = min(int(counts.max(initial=0)) + 1, SMALL_COUNTS)
        table, large = np.zeros(n_small * n_genes, int), [np.empty(0, int)]
        for cells in chunks(n_cells, TALLY_ELEMENTS // n_genes):
            key: Array = counts[cells].astype(np.int32 if counts.itemsize <= 2 and n_genes < 2**15 else np.intp)
            key *= n_genes
            key += np.arange(n_genes, dtype=key.dtype)
            if n_small == SMALL_COUNTS:
                is_large = key >= len(table)
                large.append(key[is_large])
                key[is_large] = 0
            table += torch.from_numpy(key).flatten().bincount(minlength=len(table)).numpy()
        small = n_genes + np.flatnonzero(table[n_genes:])
        rare, times = np.unique(np.hstack(large), return_counts=True)
        count, gene = np.divmod(np.append(small, rare), n_genes)
        return cls(gene, count.astype(float), np.append(table[small], times).astype(float), n_genes, n_cells)

    @classmethod
    def _of_fractions(cls, values: Array) -> Self:
        """Each is shared between the whole numbers on either side: the likelihood that random rounding would expect."""
        (n_cells, n_genes), (cell, gene) = values.shape, np.nonzero(values)
        below, share = np.divmod(values[cell, gene].astype(float), 1)
        position, keys = pd.factorize(below.astype(int) * n_genes + gene)
        parts = np.append(np.bincount(position, 1 - share), np.bincount(position, share))
        keys, position = np.unique(np.append(keys, keys + n_genes), return_inverse=True)
        count, gene = np.divmod(keys[keys >= n_genes], n_genes)
        return cls(gene, count.astype(float), np.bincount(position, parts)[keys >= n_genes], n_genes, n_cells)

    def take(self, kept: Array) -> Self:
        """The histogram of the genes in a mask."""
        rows, number = kept[self.gene], kept.cumsum() - 1
        return type(self)(
            number[self.gene[rows]], self.count[rows], self.frequency[rows], int(kept.sum()), self.n_cells
        )

    def total(self, values: Array) -> Array:
        """Sum a function of the count, which is zero at zero, over each gene's cells."""
        return np.bincount(self.gene, values * self.frequency, self.n_genes)


def dispersion_step(histogram: Histogram, dispersion: Array, sums: Array) -> tuple[Array, Array]:
    """The score for ψ and a Newton step that stays within its bounds.

    With d = 1 + ψμ, `sums` holds each gene's Σ (y - μ)/d, Σ μ(1 + ψy)/d², Σ (log d - ψμ/d) and Σ μ/d.
    """
    residual, observed_weight, log_gap, weight = sums
    size = 1 / dispersion
    arguments = torch.from_numpy(np.append(size, histogram.count + size[histogram.gene]))
    # Scipy's trigamma is over twenty times as slow.
    gammas = (arguments.polygamma(order).numpy() for order in (0, 1))
    first, second = (histogram.total(values[len(size) :] - values[histogram.gene]) for values in gammas)
    by_size = first - log_gap - dispersion * (residual + weight)
    by_size_twice = second + dispersion**2 * (2 * weight + residual - observed_weight)
    score = -(size**2) * by_size
    information = -(size**4) * by_size_twice - 2 * size**3 * by_size

    # The likelihood is close to quadratic in log(ψ + 1/mean), both near Poisson and far from it.
    scale = dispersion + histogram.n_cells / histogram.total(histogram.count).clip(1)
    floor = weight**2 / (4 * histogram.n_cells * (1 + dispersion))
    log_step = score / (scale * np.maximum(information - score / scale, floor))
    target = dispersion + scale * np.expm1(log_step.clip(-1, 1))
    return score, np.maximum(target, dispersion / 30).clip(MIN_DISPERSION, MAX_DISPERSION) - dispersion
