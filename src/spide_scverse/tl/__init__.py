"""The steps of the analysis. Each writes in place and returns None."""

from spide_scverse.tl._calibrate import calibrate
from spide_scverse.tl._composition import composition
from spide_scverse.tl._distance import distance
from spide_scverse.tl._fit import fit
from spide_scverse.tl._gene_sets import gene_sets
from spide_scverse.tl._niches import niches
from spide_scverse.tl._proximity import proximity
from spide_scverse.tl._regions import regions
from spide_scverse.tl._sensitivity import sensitivity
from spide_scverse.tl._spatial_blocks import spatial_blocks
from spide_scverse.tl._test import test

__all__ = [
    "calibrate",
    "composition",
    "distance",
    "fit",
    "gene_sets",
    "niches",
    "proximity",
    "regions",
    "sensitivity",
    "spatial_blocks",
    "test",
]
