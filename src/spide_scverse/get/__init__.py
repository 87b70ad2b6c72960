"""Results as DataFrames."""

from spide_scverse.get._calibration import calibration
from spide_scverse.get._excluded import excluded
from spide_scverse.get._gene_fits import gene_fits
from spide_scverse.get._lambda_by_celltype import lambda_by_celltype
from spide_scverse.get._ligand_receptor import ligand_receptor
from spide_scverse.get._niches import niches
from spide_scverse.get._patient_slopes import patient_slopes
from spide_scverse.get._power import power
from spide_scverse.get._results import results
from spide_scverse.get._sensitivity import sensitivity
from spide_scverse.get._slopes import slopes
from spide_scverse.get._summary import summary
from spide_scverse.get._variance_components import variance_components

__all__ = [
    "calibration",
    "excluded",
    "gene_fits",
    "lambda_by_celltype",
    "ligand_receptor",
    "niches",
    "patient_slopes",
    "power",
    "results",
    "sensitivity",
    "slopes",
    "summary",
    "variance_components",
]
