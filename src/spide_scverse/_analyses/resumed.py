"""Take up a stored fit again, for what needs its counts."""

from collections.abc import Sequence
from dataclasses import replace

from spide_scverse._fit.context import Shared
from spide_scverse._fit.plan import make_plan
from spide_scverse._fit.stream import Stream
from spide_scverse._model.record import Fit
from spide_scverse._model.settings import Resources
from spide_scverse._model.steps import Fitted


def resume(fitted: Fitted, resources: Resources, index: Sequence[int] = (), bandwidths: Sequence[int] = ()) -> Stream:
    """A stream over these index types and bandwidths of the fit, or over all."""
    fit = fitted.fit
    names = [fit.index_names[number] for number in index] or fit.index_names
    sigmas = [fitted.settings.sigmas[number] for number in bandwidths] or fitted.settings.sigmas
    settings = replace(fitted.settings, index=names, sigmas=sigmas)
    return Stream(fitted.cohort, make_plan(fitted.cohort, settings, resources.n_jobs), settings, resources)


def learned(fit: Fit, index: int, bandwidths: Sequence[int] | slice = slice(None)) -> Shared:
    """What the pilot of an index type set."""
    return Shared(fit.index.leak_rate[index, fit.index.n_cells[index] > 0], fit.index.variances[index, bandwidths])
