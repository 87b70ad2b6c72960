"""The steps of the analysis. Each writes in place and returns None."""

from spide_scverse.tl._calibrate import calibrate
from spide_scverse.tl._fit import fit
from spide_scverse.tl._niches import niches
from spide_scverse.tl._test import test

__all__ = ["calibrate", "fit", "niches", "test"]
