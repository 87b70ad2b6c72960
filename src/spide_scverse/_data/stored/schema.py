"""The present stored format: what is kept of each record, and under which name.

Only what is listed here is written or read. A field that is renamed in the code keeps its stored name, as
`stored=field`. One that is added needs a default for the files that lack it. Any other change needs a migration.
"""

from typing import Any, get_args, get_origin, get_type_hints

from spide_scverse._model import (
    Answer,
    Calibration,
    Estimates,
    Exclusion,
    Fit,
    FitInfo,
    GeneFits,
    IndexFits,
    Leakage,
    Niche,
    NicheInfo,
    Note,
    Options,
    Results,
    Settings,
)

ESTIMATES = "estimate model_variance variance df correction correction_variance"
SCHEMA: dict[type, str] = {
    Niche: "name types transform has_bandwidth genes",
    Note: "kind names n_levels",
    Exclusion: "kind reason name index_type n_cells",
    Options: "min_samples weighted combine procedure",
    Settings: """
        sample_key sigmas condition reference interaction interaction_reference covariates within index niche genes
        layer size_key method random df_method stage1 ridge leakage min_cells min_samples min_detected max_iter tol
        adjust contrasts event measure
    """,
    NicheInfo: """
        cluster_key library_key spatial_key coordinate_system um_per_unit edge sigmas types niches notes fingerprint
        proportions_key
    """,
    FitInfo: "settings exclusions notes labels_fingerprint counts_fingerprint is_outdated",
    GeneFits: f"""
        {ESTIMATES} reference_slope converged dispersion working_dispersion tile_variance errors
        index gene reported background mean_count total detected leaked_share
    """,
    IndexFits: """
        cell_type n_cells leaked_share niche_sd niche_range niche_kurtosis variances niche_shift
        n_samples n_reference n_other
    """,
    Estimates: ESTIMATES,
    Leakage: "by_source by_type by_unit from_each is_fitted",
    Fit: """
        method gene_names is_gene type_names sigmas niche_reported units contrasts arms type_cells gene_totals
        type_totals measured genes index celltype celltype_errors overall centring centre leakage adjust has_spots
        units_of_genes
    """,
    Results: "options tables inflation flat pvalues",
    Calibration: "table empirical_fdp arguments",
    Answer: "table excluded arguments",
}


def encode(value: Any) -> Any:
    """Records as dicts, at any depth."""
    if type(value) in SCHEMA:
        return {stored: encode(getattr(value, name)) for stored, name in _names(type(value))}
    return [encode(item) for item in value] if isinstance(value, list) else value


def decode(kind: Any, value: Any, **others: Any) -> Any:
    """The record or list that was encoded. `others` are the fields that another step stores."""
    if kind in SCHEMA:
        hints = get_type_hints(kind)
        known = {name: decode(hints[name], value[stored]) for stored, name in _names(kind) if stored in value}
        return kind(**known, **others)
    if get_origin(kind) is list:
        (of_item,), items = get_args(kind), value if isinstance(value, list) else value.tolist()
        return list(items) if of_item is str else [decode(of_item, item) for item in items]
    return value


def _names(kind: type) -> list[tuple[str, str]]:
    return [(entry.partition("=")[0], entry.rpartition("=")[2]) for entry in SCHEMA[kind].split()]
