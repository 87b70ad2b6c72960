import warnings
from collections.abc import Hashable, Sequence

import numpy as np

from spide_scverse._analyses.regions.compare import RegionRun
from spide_scverse._cells.survey import balanced_libraries, libraries
from spide_scverse._data import limits
from spide_scverse._data.checks.arguments import check_choices, check_whole, checked_resources, seed_of
from spide_scverse._data.checks.raw_counts import checked_counts, checked_intensities
from spide_scverse._data.coordinates import read_positions
from spide_scverse._data.features import read_features
from spide_scverse._data.obs import Data, check_labels, identifiers, resolve_table, text, texts
from spide_scverse._data.region_cells import choose_reference, comparisons, read_region_cells
from spide_scverse._data.sections import cut_spatial_blocks, read_sections
from spide_scverse._data.stored import store
from spide_scverse._data.variables import read_sizes
from spide_scverse._docstrings import documented
from spide_scverse._fit.panel import check_enough_genes
from spide_scverse._messages import listed
from spide_scverse._model import Comparison, Measure, RegionMethod
from spide_scverse._results.columns import by_pvalue
from spide_scverse._results.left_out import left_out


@documented(after=None)
def regions(
    data: Data,
    *,
    groupby: str,
    library_key: str | None,
    reference: Hashable | None = None,
    method: RegionMethod = "score",
    n_blocks: int = 8,
    sample_key: str | None = None,
    covariates: str | Sequence[str] | None = None,
    genes: str | Sequence[str] | None = None,
    layer: str | None = None,
    size_key: str | None = None,
    measure: Measure = "counts",
    min_counts: int = 20,
    spatial_key: str = "spatial",
    coordinate_system: str | None = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Compare expression between labelled regions of tissue, allowing for correlation between nearby cells or spots.

    The model is negative binomial, with a library-size offset and an intercept per section. Without `sample_key`, the
    conclusions are about these sections only.

    Parameters
    ----------
    groupby
        The column of `obs` with the regions. They should not have been drawn from the genes that are tested.
    reference
        The region that the others are compared with, or `"rest"` for all other cells. By default the first of two
        regions, or the rest where there are more.
    method
        `"score"` and `"wald"` take spatial clusters as the replicates; `"wald"` is the usual GEE test, and liberal.
        `"glmm"` fits a spatial field per gene, and is far slower.
    n_blocks
        Clusters per section. More give more power, and false calls where correlation reaches across them.
    sample_key
        The column of `obs` with the patients, to be the clusters in place of blocks.
    covariates
        Columns of `obs` to adjust for, such as the cell type.
    genes
        The genes to test; all by default.
    layer
        The layer with raw counts; `X` by default.
    size_key
        The column of `obs` with the library sizes, to be taken as they are. By default they are the sums of the
        counts, which needs 16 genes, and estimates are relative to the typical gene, except under `"wald"`.
    measure
        `"intensity"` takes non-negative values on a linear scale in place of counts, as in `tl.fit`.
    min_counts
        The counts that a gene needs in the cells compared. An intensity is counted in units of its channel's noise.
    spatial_key, coordinate_system
        Where the coordinates are, as in `tl.niches`. Their units do not matter.
    rng
        A seed or a generator, for the clusters.

    Returns
    -------
    None. Reads the counts, the coordinates and the named columns of `obs`. Writes `uns[key]["regions"]`, which
    `get.results(test="regions")` reads. A region that lies in too few clusters gets a warning and no rows.

    Examples
    --------
    >>> section = spide.datasets.simulate(design="regions", spatial_field=0.3, rng=0)
    >>> spide.tl.regions(section, groupby="region", library_key=None)
    """

    arguments = {
        name: value
        for name, value in locals().items()
        if name not in ("data", "n_jobs", "progress", "table_key", "key")
    }
    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    check_choices(method=(method, RegionMethod), measure=(measure, Measure))
    check_whole(1, min_counts=min_counts, n_blocks=n_blocks)
    if method == "glmm" and sample_key is not None:
        raise ValueError("method='glmm' has no term for patients. Use method='score', or leave `sample_key` out.")
    resources, seed = checked_resources("cpu", n_jobs, progress), seed_of(rng)
    features, section = read_features(adata, texts(genes)), read_sections(adata, library_key)
    check_labels(section, library_key)
    limits.FIELD_SECTIONS.check(len(section.categories) * (method == "glmm"), "With method='glmm', this table")
    xy = read_positions(data, adata, spatial_key, coordinate_system)[:, :2]
    if sample_key is None:
        cluster = cut_spatial_blocks(adata, xy, section, n_blocks, np.random.default_rng(seed))
    else:
        patient = identifiers(adata, sample_key, "sample_key")
        limits.UNITS.check(len(patient.categories), f"obs[{sample_key!r}]")
        check_labels(patient, sample_key)
        cluster = np.where(section.isna(), -1, patient.codes)
    if measure == "intensity":
        counts, add_up = checked_intensities(adata, layer, resources.n_jobs), balanced_libraries
    else:
        counts, add_up = checked_counts(adata, layer, resources.n_jobs)[0], libraries
    if size_key is None:
        check_enough_genes(features.is_gene.sum(), measure)
    size = add_up(counts, features.is_gene) if size_key is None else read_sizes(adata, size_key)
    reference, covariates = None if reference is None else text(reference), texts(covariates) or []
    cells, variables, exclusions = read_region_cells(adata, groupby, reference, covariates, cluster, size)
    reference = choose_reference(cells["region"], reference, groupby)
    exclusions += features.exclusions

    whole = Comparison(np.arange(adata.n_obs), xy, section.codes.astype(int), cluster, size, xy[:, :0])
    asked, panel = features.asked(texts(genes)), features.is_gene & (size_key is None and method != "wald")
    run = RegionRun(counts, features.names, asked, panel, method, sample_key is None, min_counts, resources, seed)
    tables, not_compared = run.compare_all(comparisons(cells, variables, reference, whole))
    if counts.unit is not None:
        for table in tables:
            table["mean_count"] *= counts.unit[table.index]
    untested = [left for left in not_compared if left.kind == "region"]
    if untested:
        message = f"Regions that cannot be tested: {listed(left.name for left in untested)} ({untested[0].reason})."
        if not tables:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    arguments |= {"reference": reference, "covariates": covariates, "genes": texts(genes), "rng": seed}
    excluded = left_out(untested + exclusions + not_compared[len(untested) :])
    store.write_answer(adata, key, "regions", by_pvalue(tables), excluded, arguments)
