"""The cohort of a fit, read again with other strata or more covariates."""

from dataclasses import replace

import numpy as np
from anndata import AnnData

from spide_scverse._analyses.sensitivity.verdicts import Alternative
from spide_scverse._arrays import Array, group_codes
from spide_scverse._data.obs import labels
from spide_scverse._data.reading import read_cohort
from spide_scverse._messages import listed, require_known
from spide_scverse._model import Cohort, Fitted, Settings


def read_alternatives(
    adata: AnnData, key: str, fitted: Fitted, within: list[str], covariates: list[str], n_jobs: int
) -> list[Alternative]:
    """Each column alone, and then the covariates together."""
    require_known(within, adata.obs.columns, "within", "the columns of obs")
    require_known(covariates, adata.obs.columns, "covariates", "the columns of obs")
    settings = fitted.settings
    if used := [name for name in covariates if name in settings.covariates]:
        raise ValueError(f"The fit is adjusted for {listed(used)} already. Leave it out of `covariates`.")
    if constant := [name for name in covariates if len(labels(adata, name, "covariates").categories) < 2]:
        raise ValueError(f"{listed(constant)} does not vary, so it would check nothing. Leave it out of `covariates`.")

    def read(name: str, changed: Settings) -> Cohort:
        return _like_the_fit(fitted, read_cohort(adata, key, changed, n_jobs).cohort, name)

    alternatives = []
    for name in within:
        cohort = _nested(fitted.cohort, read(name, replace(settings, within=name)), name)
        alternatives.append(Alternative("within", f"within {name}", cohort))
    for names in [[name] for name in covariates] + [covariates] * (len(covariates) > 1):
        name = " + ".join(names)
        cohort = read(name, replace(settings, covariates=[*settings.covariates, *names]))
        alternatives.append(Alternative("covariates", f"with {name}", cohort))
    return alternatives


def _like_the_fit(fitted: Fitted, cohort: Cohort, name: str) -> Cohort:
    """With the fit's contrasts, in its order, and with its arrays where they are the same."""
    contrasts = {contrast.name: contrast for contrast in cohort.study.contrasts}
    if lost := [contrast for contrast in fitted.fit.contrast_names[1:] if contrast not in contrasts]:
        raise ValueError(f"{name!r} has no values in an arm of {listed(lost)}. Fill them in, or leave it out.")
    study = replace(cohort.study, contrasts=tuple(contrasts[own] for own in fitted.fit.contrast_names[1:]))
    return replace(fitted.cohort, unit=cohort.unit, stratum=cohort.stratum, covariates=cohort.covariates, study=study)


def _nested(former: Cohort, cohort: Cohort, name: str) -> Cohort:
    """Within the fit's own strata as well, which may be subtypes."""
    used, stratum = (former.stratum >= 0) & (cohort.stratum >= 0), np.full(len(cohort.stratum), -1)
    stratum[used] = group_codes(former.stratum[used], cohort.stratum[used])

    def n_groups(strata: Array) -> int:
        return int(group_codes(strata[used], cohort.cell_type[used]).max())

    if n_groups(stratum) == n_groups(former.stratum):
        raise ValueError(
            f"within={name!r} would check nothing: the fit already compares only cells that share its value. Name a "
            "column that varies among the cells of a type in a section, or pass a patient's value in `covariates`."
        )
    return replace(cohort, stratum=stratum)
