"""The Cox model without any slope in it, whose residuals stand for survival."""

import numpy as np
from scipy.optimize import minimize

from spide_scverse._arrays import Array

# A level with no event has a log hazard ratio of minus infinity. Within this, its hazard is as good as zero.
MAX_LOG_HAZARD = 200


def martingale_residuals(time: Array, event: Array, covariates: Array) -> Array:
    """Each patient's event less the events expected of them by their time, with Breslow's rule for ties."""
    at_risk = (time >= time[event, None]).astype(float)

    def residuals(coefficients: Array) -> tuple[float, Array]:
        """The negative log partial likelihood as well."""
        log_hazard = (covariates @ coefficients).clip(-MAX_LOG_HAZARD, MAX_LOG_HAZARD)
        hazard = np.exp(log_hazard)
        total = at_risk @ hazard
        return np.log(total).sum() - log_hazard[event].sum(), event - hazard * (1 / total @ at_risk)

    def loss(coefficients: Array) -> tuple[float, Array]:
        value, found = residuals(coefficients)
        return value, -found @ covariates

    start = np.zeros(covariates.shape[1])
    return residuals(minimize(loss, start, jac=True, tol=1e-8).x if len(start) else start)[1]
