"""The estimators: how each reduces the cells to evidence, and tests it across patients."""

from spide_scverse._fit.context import Context
from spide_scverse._fit.methods import mixed, tiled, two_stage
from spide_scverse._fit.methods.cell_fit import CellFit
from spide_scverse._stats.across import Contrasts, across_patients
from spide_scverse._stats.least_squares import Weighted

ESTIMATORS = {
    "moderated": tiled.fit_blocks,
    "sandwich": tiled.fit_blocks,
    "two_stage": two_stage.fit_blocks,
    "mixed": mixed.fit_blocks,
}


def contrasts(context: Context, fit: CellFit, weighted: Weighted) -> list[Contrasts]:
    """The tests of each of the fit's designs."""
    if context.settings.method == "mixed":
        return [mixed.wald_test(context, fit, weighted, design) for design in fit.designs]
    return [across_patients(weighted, design) for design in fit.designs]
