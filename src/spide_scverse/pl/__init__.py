"""Plots. Each takes `ax=`, returns the Axes and never shows the figure."""

from spide_scverse.pl._bandwidths import bandwidths
from spide_scverse.pl._gene_sets import gene_sets
from spide_scverse.pl._gradient import gradient
from spide_scverse.pl._lambda_by_celltype import lambda_by_celltype
from spide_scverse.pl._niche import niche
from spide_scverse.pl._pairs import pairs
from spide_scverse.pl._power import power
from spide_scverse.pl._qq import qq
from spide_scverse.pl._sensitivity import sensitivity
from spide_scverse.pl._slopes import slopes
from spide_scverse.pl._spatial import spatial
from spide_scverse.pl._triplet import triplet
from spide_scverse.pl._volcano import volcano

__all__ = [
    "bandwidths",
    "gene_sets",
    "gradient",
    "lambda_by_celltype",
    "niche",
    "pairs",
    "power",
    "qq",
    "sensitivity",
    "slopes",
    "spatial",
    "triplet",
    "volcano",
]
