"""From a table with niches to the checked arrays that a fit takes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array, group_codes, per_group
from spide_scverse._cells.survey import libraries
from spide_scverse._data import limits
from spide_scverse._data.checks import replicates
from spide_scverse._data.checks.raw_counts import read_values
from spide_scverse._data.design import StudyCells, read_design
from spide_scverse._data.features import read_features
from spide_scverse._data.gradients import check_gradients_unchanged, sections_without
from spide_scverse._data.obs import check_labels, labels
from spide_scverse._data.sections import are_spatial_blocks, read_sections
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import (
    counts_fingerprint,
    current_fit,
    current_niches,
    labels_fingerprint,
    niche_values,
)
from spide_scverse._data.tissue import piece_codes
from spide_scverse._data.variables import is_labels, read_sizes, read_variables
from spide_scverse._data.weights import Typing
from spide_scverse._messages import listed, require_known
from spide_scverse._model import Cohort, Exclusion, Fit, Fitted, NicheInfo, Note, Settings, names_of, of_kind


@dataclass(frozen=True)
class Reading:
    """The cohort, and what was learned in reading it."""

    cohort: Cohort
    settings: Settings  # with the references that were chosen
    position: Array
    cell_covariates: list[str]
    exclusions: list[Exclusion]
    notes: list[Note]
    labels_fingerprint: str


def read_cohort(adata: AnnData, key: str, settings: Settings, n_jobs: int, is_new: bool = True) -> Reading:
    """A stored fit need not pass again the checks that are only for a new one."""
    info, position = current_niches(adata, key)
    features = read_features(adata, settings.genes)
    require_known(settings.index or [], info.types, "index", "the cell types")
    require_known(settings.niche or [], names_of(info.niches), "niche", "the niche types")
    gradients = [info.niches[number].name for number in of_kind(info.niches, "gradient")]
    if both := [name for name in gradients if name in settings.covariates]:
        raise ValueError(f"{both[0]!r} is a gradient and a covariate. Leave it out of `gradients` or of `covariates`.")
    n_types = len(of_kind(info.niches, "type"))
    if n_types < 2 and not gradients:
        raise ValueError(
            f"There is one niche type only, {info.niches[0].name!r}, and a type's own niche is not tested."
        )

    typing, section = Typing.read(adata, info.cluster_key, info.proportions_key), read_sections(adata, info.library_key)
    typing = typing.in_order(info.types)
    if typing.weights is not None and (settings.rules.estimator != "tiled" or settings.measure != "counts"):
        raise ValueError("Spots take counts, with method='moderated' or 'sandwich'. Leave `method` and `measure` out.")
    (design, variables), piece = checked_design(adata, info, position, settings, is_new), piece_codes(position)
    study = design.study
    if not settings.rules.compares_within_patients:
        replicates.check_one_unit_per_patient(study.units["sample"], settings.method)

    n_columns = 1 + study.covariates.shape[1] + max((c.design.shape[1] for c in study.contrasts), default=0)
    limits.COEFFICIENTS.check(n_columns * n_types, "This design")
    if typing.weights is not None:
        limits.SPOT_EVIDENCE.check(len(study.units) * n_types**2, "With spots, this design")
    stored = niche_values(adata, key, info.sigmas[0])
    if is_new:
        check_gradients_unchanged(adata, info.niches, stored, piece)

    counts, is_normalised = read_values(adata, settings, n_jobs)
    cohort = Cohort(
        # Sums of normalised values would round otherwise than in a later pass, and so fail the fit's checksum.
        counts=counts.held() if is_new and not is_normalised else counts,
        is_normalised=is_normalised,
        genes=features.names,
        is_gene=features.is_gene,
        size=None if settings.size_key is None else read_sizes(adata, settings.size_key),
        types=info.types,
        niches=info.niches,
        niche_values={sigma: niche_values(adata, key, sigma) for sigma in settings.sigmas},
        adjust=settings.adjust,
        xy=position[:, :2],
        section=piece,
        section_names=np.array(section.categories)[per_group(piece[piece >= 0], section.codes[piece >= 0])],
        cell_type=typing.code,
        unit=design.unit,
        stratum=design.stratum,
        covariates=design.covariates,
        study=study,
        weights=typing.weights,
        units_of_genes=counts.unit,
    )
    untyped = (
        f"no value in obs[{info.cluster_key!r}]"
        if info.cluster_key
        else f"no weights in obsm[{info.proportions_key!r}]"
    )
    lacking = {untyped: typing.code < 0, f"no value in obs[{info.library_key!r}]": section.isna() & (typing.code >= 0)}
    exclusions = [Exclusion("cells", why, n_cells=int(lacks.sum())) for why, lacks in lacking.items() if lacks.any()]
    exclusions += [*design.exclusions, *features.exclusions, *sections_without(info.niches, stored, section)]
    notes = [Note("spatial blocks")] * are_spatial_blocks(adata, settings.sample_key) + design.notes
    checksum = labels_fingerprint(variables, position)
    return Reading(cohort, design.settings, position, design.cell_covariates, exclusions, notes, checksum)


def checked_design(
    adata: AnnData, info: NicheInfo, position: Array, settings: Settings, is_new: bool = True
) -> tuple[StudyCells, pd.DataFrame]:
    """With the columns that it was read from."""
    (variables, names), piece = read_variables(adata, settings), piece_codes(position)
    for variable in names if is_new else ():
        if is_labels(variables[variable]):
            meant = {"condition": settings.reference, "group": settings.interaction_reference}.get(variable)
            check_labels(variables[variable].array, names[variable], meant)
    if are_spatial_blocks(adata, settings.sample_key):
        replicates.check_condition_within_sections(variables.assign(section=piece)[piece >= 0], names)
    else:
        cells = variables.assign(section=read_sections(adata, info.library_key))
        replicates.check_one_patient_per_section(cells, settings.sample_key, info.library_key)
    design = read_design(variables, names, piece, settings)
    limits.EVIDENCE.check(len(design.study.units) * len(of_kind(info.niches, "type")) ** 2, "This design")
    if is_new:
        replicates.check_something_to_test(design.study, design.settings)
    return design, variables


def with_types_only(cohort: Cohort, asked: list[str] | None) -> Cohort:
    """For composition: without the ligands and the gradients."""
    if cohort.weights is not None:
        raise ValueError(
            "Between patients, a gene that follows a type's abundance cannot be told from an error in that type's "
            "weights, so `tl.composition` takes no spots. `tl.fit` tests niches within each patient."
        )
    n_types = len(of_kind(cohort.niches, "type"))
    require_known(asked or [], names_of(cohort.niches[:n_types]), "niche", "the niches of cell types")
    values = {sigma: stored[:, :n_types] for sigma, stored in cohort.niche_values.items()}
    return replace(cohort, niches=cohort.niches[:n_types], niche_values=values)


def read_fitted(adata: AnnData, key: str, layer: str | None, n_jobs: int, genes: list[str] | None = None) -> Fitted:
    """The stored fit and what it was made from. Refuses cells or counts that have changed, among these genes or all."""
    store.check_not_outdated(adata, key)
    info, fit = current_fit(adata, key), store.read_fit(adata, key)
    settings = replace(info.settings, layer=layer or info.settings.layer, genes=genes or info.settings.genes)
    needed = np.unique(fit.genes.gene) if genes is None else np.flatnonzero(fit.asked(genes))
    columns = adata.var_names.astype(str).drop_duplicates().get_indexer(pd.Index(fit.gene_names))
    _check_same_genes(fit, needed[columns[needed] < 0])
    reading = read_cohort(adata, key, settings, n_jobs, is_new=False)
    contrasts = sorted(reading.cohort.study.contrasts, key=lambda contrast: fit.contrast_names.index(contrast.name))
    cohort = replace(reading.cohort, study=replace(reading.cohort.study, contrasts=tuple(contrasts)))
    depth = np.asarray(adata.obsm.get(store.depth_key(key), np.zeros((adata.n_obs, 1))))[:, 0]
    library = libraries(cohort.counts, cohort.is_gene)
    if counts_fingerprint(library, cohort.size, depth, reading.position) != info.counts_fingerprint:
        raise ValueError(
            f"The counts or genes have changed since the fit, or obsm[{store.depth_key(key)!r}] has. Name the counts "
            "with `layer=`, or refit."
        )
    return Fitted(cohort, settings, fit, depth, columns[fit.genes.gene])


def _check_same_genes(fit: Fit, changed: Array) -> None:
    if len(changed):
        raise ValueError(
            f"The counts or genes have changed since the fit: {listed(fit.gene_names[gene] for gene in changed)} "
            "has been renamed or removed. Restore the names, or run `tl.fit` again."
        )


def unit_strata(adata: AnnData, name: str | None, cohort: Cohort) -> Array:
    """A code per unit for a column with one value per patient. Patients without a value form a stratum."""
    used, patient = cohort.unit >= 0, cohort.study.patient
    codes = np.zeros(used.sum(), int) if name is None else labels(adata, name, "strata").codes[used].astype(int) + 1
    of_patient = per_group(patient[cohort.unit[used]], codes)
    if (of_patient[patient[cohort.unit[used]]] != codes).any():
        raise ValueError(f"strata={name!r} varies within a patient. Name a column with one value per patient.")
    return group_codes(of_patient[patient])
