"""What the panel measures: the genes that each section has, and what can set a cell's depth."""

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._stats.centring import FADE_GENES

# With fewer genes, those that respond move the depth, and the typical gene cannot be told from them.
MIN_GENES = int(FADE_GENES[1])
# Intensities with at most so many channels get a depth that their responses do not move, in place of centring. The
# typical marker of so few is itself too noisy to take off.
MAX_MARKERS = 100
NO_CENTRING = MAX_MARKERS + np.arange(2)
# No count where this many were expected is no chance, even in a patient with a tenth of the usual level.
PLAINLY_MISSING = 50
# Sections that plainly lack one gene are on another panel, so less will do for the other genes that they all lack.
ALSO_MISSING = 8


def measured_genes(seen: Array, libraries: Array, totals: Array) -> Array:
    """Whether each section has each gene on its panel. Joining tables fills the others with zeros.

    `seen` (sections, genes) marks a count. `libraries` (sections, types) and `totals` (types, genes) sum the counts.
    """
    measured, some = np.ones_like(seen), np.flatnonzero(~seen.all(0) & (totals.sum(0) >= ALSO_MISSING))
    seen, totals = seen[:, some], totals[:, some]
    shares = totals / (libraries.T @ seen).clip(1)

    def expected(in_types: Array) -> Array:
        # A share that rests on a few counts promises no more than those.
        return np.minimum(in_types @ shares, totals.sum(0))

    plain = (~seen & (expected(libraries) >= PLAINLY_MISSING)).any(0)
    panels = np.unique(~seen[:, plain].T, axis=0).astype(np.float32)
    lacked = (panels @ seen == 0) & (expected(panels @ libraries) >= ALSO_MISSING)
    measured[:, some] = (panels.T @ lacked == 0) | ~libraries.any(1, keepdims=True)
    return measured


def check_enough_genes(n_genes: int, measure: str = "counts") -> None:
    if n_genes < MIN_GENES and measure == "intensity":
        raise ValueError(
            f"Only {n_genes} channels have values in every section, and it takes {MIN_GENES} to set a cell's depth. "
            "Keep the whole panel and choose channels with `genes=`, or name a depth with `size_key=`: the cell's area "
            "for summed intensities, or a column of ones for means."
        )
    if n_genes < MIN_GENES:
        raise ValueError(
            f"Only {n_genes} genes have counts and are measured in every section, and it takes {MIN_GENES} to set a "
            "cell's depth: with fewer, a gene that rises makes the others seem to fall. Keep the whole panel and "
            "choose genes with `genes=`, or name each cell's total over the whole panel with `size_key=`."
        )


def counts_outside(size: Array, library: Array, n_genes: int, size_key: str | None) -> Array | None:
    """Each cell's counts of the genes that the table lacks, if those should set the depth in place of its own.

    They leave out the genes that are tested, which were often chosen because they respond.
    """
    outside = size - library
    if (outside < -1e-3 * library).any():
        raise ValueError(
            f"obs[{size_key!r}] is below the sum of the counts in {(outside < -1e-3 * library).sum():,} cells. "
            "`size_key` takes each cell's total count over the whole panel, not a size factor, an area or a log."
        )
    if n_genes >= MIN_GENES and np.nansum(outside) < library.sum():
        return None
    if (outside > 0.5).sum() < (size > 0).sum() / 2:
        raise ValueError(
            f"In most cells, obs[{size_key!r}] holds no counts beyond those of the table's {n_genes} genes. Take the "
            "totals over the whole panel, before any genes are dropped."
        )
    return np.nan_to_num(outside).clip(0)
