from collections.abc import Hashable, Sequence
from typing import Any

import torch

from spide_scverse._data.checks.arguments import checked_resources, checked_settings
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.reading import read_cohort
from spide_scverse._data.stored import store
from spide_scverse._data.stored.current import counts_fingerprint
from spide_scverse._docstrings import documented
from spide_scverse._fit.driver import fit_cohort, plan_fit
from spide_scverse._fit.stream import Stream
from spide_scverse._model import Compared, DfMethod, FitInfo, Measure, MethodName, Random, Stage1

# In bytes. A larger fit does without the patients' errors, and `tl.gene_sets` then reads the counts again.
ROOM_FOR_ERRORS = 2**28


@documented(after="tl.niches")
def fit(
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
    adjust: bool = True,
    index: str | Sequence[str] | None = None,
    niche: str | Sequence[str] | None = None,
    genes: str | Sequence[str] | None = None,
    sigma: float | Sequence[float] | None = None,
    layer: str | None = None,
    size_key: str | None = None,
    measure: Measure = "counts",
    method: MethodName = "moderated",
    random: Random = "intercept",
    df_method: DfMethod = "satterthwaite",
    stage1: Stage1 = "ols",
    ridge: float = 0,
    leakage: bool = True,
    min_cells: int = 10,
    min_samples: int = 4,
    min_detected: int = 100,
    max_iter: int = 50,
    tol: float = 0.01,
    block_size: int | None = None,
    device: str | torch.device = "auto",
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Estimate how each gene in each cell type follows each niche, with patients as the replicates.

    Each gene gets a negative binomial regression on the log1p niches, with an intercept per section. The cells of each
    patient are then reduced to evidence on the slopes, and that evidence is pooled and compared between conditions.
    Whatever cannot be fitted is left out and listed by `get.excluded`.

    Parameters
    ----------
    sample_key
        The column of `obs` with the patients, or with the blocks of `tl.spatial_blocks`.
    condition
        The column of `obs` to compare slopes by: labels, or a continuous number. If it varies within patients, they
        are compared with themselves. Without it there is only the pooled test.
    reference
        The level that the others are compared with. Of two levels, the default is the first category or, for plain
        text, the first in natural order (Day2 before Day10).
    contrasts
        `"all"` compares every pair of conditions, and not only each with the reference.
    event
        For survival: the column of `obs` that says whether the event was seen. `condition` is then the time to the
        event or to censoring.
    interaction
        A column of `obs` with groups of patients. The condition test then asks whether the condition's effect on the
        slope differs between the groups.
    interaction_reference
        The group that the others are compared with.
    covariates
        Columns of `obs` to adjust for. One that varies within sections adjusts the cells' expression; one that does
        not adjusts the patients' slopes.
    within
        A column of `obs` with subtypes or tissue domains. Slopes are estimated within them, so a change in their mix
        is not taken for regulation.
    adjust
        Whether each gradient and ligand is tested with the cell types' niches held fixed. False gives its total effect,
        which is what a margin usually wants.
    index
        The cell types to fit; all by default.
    niche
        The niches to report; all by default. Every cell type's niche is adjusted for either way.
    genes
        The genes to report; by default, all that are detected often enough. What genes share is still learned from the
        panel at large.
    sigma
        Which of the niches' bandwidths to fit; all by default.
    layer
        The layer with raw counts or intensities; `X` by default.
    size_key
        The column of `obs` with each cell's total count over the whole panel, for an object that holds few of its
        genes. Without it, the object needs 16 genes. For intensities, it is each cell's depth, taken as it is.
    measure
        `"intensity"` takes non-negative values on a linear scale, such as proteins' intensities, in place of counts.
        It also takes fractional expected counts. No result depends on a channel's unit.
    method
        `"moderated"` tests against a sandwich variance that borrows strength across triplets, and `"sandwich"` against
        each triplet's own. `"two_stage"` fits each patient alone, then compares them niche by niche.
        `"mixed"` is spiDE's mixed model, which takes cells for independent and makes false calls on real tissue.
    random
        For `"mixed"`: what varies between patients. `"slope"` includes the intercept.
    df_method
        For `"mixed"`: Satterthwaite's degrees of freedom, or the number of patients less the design's columns.
    stage1
        For `"two_stage"`: least squares on log-normalised counts or on any normalised `layer`, or a negative binomial
        fit with a pooled dispersion. The estimates of `"ols"` are in the units of those values.
    ridge
        For `"mixed"`: a penalty on the squared fixed slopes, per SD of the niche.
    leakage
        Whether to correct for the transcripts that cells receive from neighbours of other types. For spots: for
        those that the weights give to the wrong type.
    min_cells
        The cells of an index type that a patient needs in order to contribute to it.
    min_samples
        The contributing patients that an index type needs.
    min_detected
        A gene is fitted if this many index cells have a count, or 10% of them. A gene in `genes` needs 10 cells.
    max_iter
        The most Newton steps for a gene.
    tol
        A gene has converged when a step promises less than this in twice its log-likelihood.
    block_size
        Genes per block; by default, at most 512 and about 16 million counts, or what a GPU has room for.

    Returns
    -------
    None. Reads the counts, the niches and the named columns of `obs`. Writes `uns[key]["fit"]` and
    `obsm["{key}_depth"]`, and drops what was made from an earlier one.

    Examples
    --------
    >>> spide.tl.fit(adata, sample_key="patient", condition="response", reference="non-responder")
    """

    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    settings = checked_settings(store.read_niche_info(adata, key).sigmas, locals())
    resources = checked_resources(device, n_jobs, progress, client, block_size)

    reading = read_cohort(adata, key, settings, resources.n_jobs)
    plan = plan_fit(reading.cohort, reading.settings, resources.n_jobs)
    result = fit_cohort(Stream(reading.cohort, plan, reading.settings, resources, ROOM_FOR_ERRORS))

    checksum = counts_fingerprint(plan.library, reading.cohort.size, plan.depth, reading.position)
    exclusions = reading.exclusions + plan.exclusions
    info = FitInfo(reading.settings, exclusions, reading.notes, reading.labels_fingerprint, checksum)
    store.write_fit(adata, key, info, result, plan.depth)
