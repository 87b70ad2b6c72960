"""The estimators: how each reduces the cells to evidence, and tests it across patients."""

from spide_scverse._fit.cohort import Method
from spide_scverse._fit.context import Context
from spide_scverse._fit.methods import mixed, tiled, two_stage
from spide_scverse._fit.methods.cell_fit import CellFit
from spide_scverse._stats.across import Contrasts, across_patients
from spide_scverse._stats.components import residual_test
from spide_scverse._stats.least_squares import UnitDesign, Weighted

ESTIMATORS = {
    "moderated": tiled.fit_blocks,
    "sandwich": tiled.fit_blocks,
    "two_stage": two_stage.fit_blocks,
    "mixed": mixed.fit_blocks,
}


def compare_patients(method: Method, weighted: Weighted, design: UnitDesign) -> Contrasts:
    """Weighted least squares for `two_stage`, unless patients repeat; otherwise the sandwich."""
    independent = int(design.patient.max()) + 1 == len(design.patient)
    return (residual_test if method == "two_stage" and independent else across_patients)(weighted, design)


def contrasts(context: Context, fit: CellFit, weighted: Weighted) -> list[Contrasts]:
    """Those of each design."""
    if context.settings.method == "mixed":
        return [mixed.wald_test(context, fit, weighted, design) for design in fit.designs]
    return [compare_patients(context.settings.method, weighted, design) for design in fit.designs]
