import warnings
from collections.abc import Hashable, Sequence

from spide_scverse._analyses.pair_ratios import Ratios
from spide_scverse._analyses.pair_tests import pair_tables
from spide_scverse._data.checks.arguments import checked_resources, checked_settings
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.reading import checked_design
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import current_niches
from spide_scverse._data.stored.schema import encode
from spide_scverse._data.tissue import piece_codes
from spide_scverse._data.typed_cells import asked_pairs, read_typed_cells
from spide_scverse._docstrings import documented
from spide_scverse._model import Compared, Exclusion, counted_types
from spide_scverse._results.left_out import left_out


@documented(after="tl.niches")
def proximity(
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
    within: str | None = None,
    index: str | Sequence[str] | None = None,
    niche: str | Sequence[str] | None = None,
    sigma: float | Sequence[float] | None = None,
    min_cells: int = 10,
    min_samples: int = 4,
    n_jobs: int | None = None,
    progress: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Test whether two cell types lie together more than chance, and whether the condition changes that.

    Each patient has a ratio: the niche around the index type's cells, over what it would be if the labels were shuffled
    within each section. The patients are the replicates. Conditions are compared as if all patients had the same shares
    of the types, so that a change in abundance alone is not called. No counts are read.

    Parameters
    ----------
    sample_key, condition, reference, contrasts, event, interaction, interaction_reference
        The design, as in `tl.fit`.
    covariates
        Columns of `obs` with one value per patient or section.
    within
        A column of `obs` with tissue domains. Labels are shuffled within them, so two types are not called only for
        sharing a domain.
    index, niche, sigma
        The cell types, niches and bandwidths to test; by default all, without ligands and gradients.
    min_cells
        The cells of each of the two types that a patient needs in order to contribute. For spots, their summed weights.
    min_samples
        The contributing patients that a pair needs.

    Returns
    -------
    None. Reads the positions, the types and the named columns of `obs`. Writes `uns[key]["proximity"]`, which
    `get.results(test="proximity")` reads. For the contrast `"pooled"`, `estimate` is the ratio less 1; for the others,
    it is the difference in the ratio. Above 0, the types are closer.

    Examples
    --------
    >>> spide.tl.proximity(adata, sample_key="patient", condition="response")
    >>> pairs = spide.get.results(adata, test="proximity")
    """
    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    info, position = current_niches(adata, key)
    settings = checked_settings(info.sigmas, locals())
    resources = checked_resources("cpu", n_jobs, progress)
    niches = [one for one in info.niches if one.kind == "type"]
    pairs = asked_pairs(info.types, niches, settings)
    design, _ = checked_design(adata, info, position, settings)
    if design.cell_covariates:
        raise ValueError(
            f"The covariate {design.cell_covariates[0]!r} varies within sections, and proximity has one value per "
            "patient. Leave it out, pass its mean per patient or, if it names tissue domains, pass it as `within`."
        )

    cells, counted = read_typed_cells(adata, info, position, design), counted_types(niches, info.types)
    ratios = Ratios.of(cells, counted, len(design.study.units), settings, resources)
    table, untested = pair_tables(ratios, pairs, design.study, settings.sigmas, min_samples)
    unplaced = int((piece_codes(position) < 0).sum())
    exclusions = [Exclusion("cells", "no type or no section", n_cells=unplaced)] if unplaced else []
    excluded = left_out(exclusions + design.exclusions, *untested)
    if (n_untested := sum(map(len, untested))) > len(table):
        warnings.warn(
            f"{n_untested} of {n_untested + len(table)} tests could not be made. The commonest reason: "
            f"{excluded['reason'].mode()[0]}. See `get.excluded(test='proximity')`.",
            stacklevel=2,
        )
    store.write_answer(adata, key, "proximity", table, excluded, encode(design.settings))
