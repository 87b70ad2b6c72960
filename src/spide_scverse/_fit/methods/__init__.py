"""An object per estimator: how it reduces the cells to evidence, and tests that across patients."""

from spide_scverse._fit.context import Context, Shared
from spide_scverse._fit.methods.estimator import Estimator
from spide_scverse._fit.methods.mixed import Mixed
from spide_scverse._fit.methods.tiled import Tiled
from spide_scverse._fit.methods.two_stage import TwoStage

ESTIMATORS: dict[str, type[Estimator]] = {"tiled": Tiled, "two_stage": TwoStage, "mixed": Mixed}


def estimator_for(context: Context, shared: Shared) -> Estimator:
    return ESTIMATORS[context.settings.rules.estimator](context, shared)
