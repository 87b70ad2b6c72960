import warnings
from collections.abc import Hashable, Sequence
from typing import Literal

import torch

from spide_scverse._analyses.between_patients import fit_composition
from spide_scverse._data.checks.arguments import check_choices, checked_resources, checked_settings
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.reading import read_cohort, with_types_only
from spide_scverse._data.stored import store
from spide_scverse._data.stored.schema import encode
from spide_scverse._docstrings import documented
from spide_scverse._fit.leakage import with_leakage
from spide_scverse._fit.plan import plan_new_fit
from spide_scverse._fit.stream import Stream
from spide_scverse._model import Compared, Measure, Options
from spide_scverse._results.left_out import left_out, untested
from spide_scverse._results.losses import lost_triplets
from spide_scverse._results.tables import triplet_table
from spide_scverse._results.testing import run_tests

CompositionMethod = Literal["moderated", "sandwich"]


@documented(after="tl.niches")
def composition(
    data: Data,
    *,
    sample_key: str,
    condition: str | None = None,
    reference: Hashable | None = None,
    contrasts: Compared = "reference",
    event: str | None = None,
    interaction: str | None = None,
    interaction_reference: Hashable | None = None,
    covariates: str | Sequence[str] | None = None,
    index: str | Sequence[str] | None = None,
    niche: str | Sequence[str] | None = None,
    genes: str | Sequence[str] | None = None,
    sigma: float | Sequence[float] | None = None,
    layer: str | None = None,
    size_key: str | None = None,
    measure: Measure = "counts",
    method: CompositionMethod = "moderated",
    leakage: bool = True,
    min_cells: int = 10,
    min_samples: int = 4,
    min_detected: int = 100,
    device: str | torch.device = "auto",
    n_jobs: int | None = None,
    progress: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Test whether patients with more of a niche express a gene differently, and whether the condition changes that.

    Each index type's pseudobulk expression is regressed on its mean log1p niche, one niche at a time, adjusted for the
    condition. This is the association between patients that `tl.fit` removes: never report one as the other.

    Parameters
    ----------
    sample_key, condition, reference, contrasts, event, interaction, interaction_reference
        The design, as in `tl.fit`.
    covariates
        Columns of `obs` with one value per patient or section.
    index, niche, genes, sigma, layer, size_key, measure, leakage, min_cells, min_samples, min_detected
        As in `tl.fit`.
    method
        Whether variances are moderated across triplets.

    Returns
    -------
    None. Reads the counts, the niches and the named columns of `obs`. Writes `uns[key]["composition"]`, which
    `get.results(test="composition")` reads: the contrast `"pooled"` is the slope, and the others its differences.

    Examples
    --------
    >>> spide.tl.composition(adata, sample_key="patient", condition="response", covariates="age")
    """

    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    check_choices(method=(method, CompositionMethod))
    settings = checked_settings(store.read_niche_info(adata, key).sigmas, locals())
    resources = checked_resources(device, n_jobs, progress)

    reading = read_cohort(adata, key, settings, resources.n_jobs)
    cohort, settings = with_types_only(reading.cohort, settings.niche), reading.settings
    if reading.cell_covariates:
        raise ValueError(
            f"The covariate {reading.cell_covariates[0]!r} varies within sections, and composition compares whole "
            "patients. Leave it out, or pass its mean per patient."
        )
    plan = plan_new_fit(cohort, settings, resources.n_jobs)
    plan = with_leakage(cohort, plan, settings, resources.n_jobs)
    fit = fit_composition(Stream(cohort, plan, settings, resources))
    table = triplet_table(fit, run_tests(fit, Options(min_samples), resources.n_jobs))
    for loss in lost_triplets(fit, min_samples):
        warnings.warn(loss, stacklevel=2)
    excluded = left_out(reading.exclusions + plan.exclusions, *untested(fit, fit.asked(settings.genes)))
    store.write_answer(adata, key, "composition", table.drop(columns="weight"), excluded, encode(settings))
