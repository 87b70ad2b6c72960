"""Which of a gene's parts of a spot each type is, and where it holds enough of the counts to be tested."""

import numpy as np

from spide_scverse._arrays import Array, shares

# The algebra costs the cube of the parts, and the fifth type rarely holds enough of a gene to show an effect.
MAX_PARTS = 5
# With less, errors in the weights of the other types would outweigh the type's own counts.
MIN_SHARE = 0.05


def parts_of(totals: Array) -> Array:
    """From each type's counts (types, genes). The parts go from most to least, and the last takes all that is left."""
    return np.minimum((-totals).argsort(0, kind="stable").argsort(0), MAX_PARTS - 1)


def is_testable(totals: Array) -> Array:
    """(types, genes)"""
    return (shares(totals.T).T >= MIN_SHARE) & ((parts_of(totals) < MAX_PARTS - 1) | (len(totals) <= MAX_PARTS))
