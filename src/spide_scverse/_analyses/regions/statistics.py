"""Compare labelled regions, with spatial clusters or a spatial field to carry the correlation between cells."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from spide_scverse._arrays import Array, chunks, group_codes, group_means, per_group
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign
from spide_scverse._cells.clusters import spatial_clusters
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.evidence import working_values
from spide_scverse._cells.packed import by_gene, unpack
from spide_scverse._cells.region_parts import far_field_scores, part_information
from spide_scverse._cells.solver import Solution, solve
from spide_scverse._cells.spatial_glmm import Field, fit_field
from spide_scverse._model import Comparison, RegionMethod
from spide_scverse._stats.across import Contrasts, across_patients
from spide_scverse._stats.centring import typical
from spide_scverse._stats.least_squares import UnitDesign, Weighted

CPU = torch.device("cpu")
# The Wald test is to match GEE software, so the fit goes further than that of the niches.
MAX_ITER, TOLERANCE = 50, 1e-3
# The field's cost grows with the cube of its knots.
KNOTS, MIN_KNOTS = 300, 5
# A few such arrays fit a CPU's cache.
BLOCK_ELEMENTS = 2**19
# The sandwich of a side with no counts is zero, however few counts were expected there.
MIN_SHARE_OF_MODEL_VARIANCE = 0.25
NO_COUNTS_VARIANCE = 4
# The share of the variance of independent cells that is not put down to a field. A false call comes from a sandwich
# that is small by chance, so taking off all of it would miss weak fields.
SURELY_NOT_FIELD = 0.5


def expected_df(comparison: Comparison) -> float:
    """The sandwich's degrees of freedom, were all cells alike; NaN where the region cannot be told from the rest."""
    information = torch.tensor(part_information(comparison))[None]
    return _across_clusters(comparison, information, torch.zeros_like(information[..., 0])).df.item()


def shortfall(rng: np.random.Generator, comparison: Comparison) -> float:
    """The estimate's variance over its sandwich, under a field that reaches across the clusters' borders."""
    scores = torch.from_numpy(far_field_scores(rng, comparison))
    found = _across_clusters(
        comparison, torch.tensor(part_information(comparison)).expand(len(scores), -1, -1, -1), scores
    )
    return max(float(found.estimate.square().sum() / found.variance.sum()), 1)


def gene_blocks(comparison: Comparison, method: RegionMethod, n_genes: int) -> list[slice]:
    n_parts, n_sections = comparison.part.max() + 1, comparison.section.max() + 1
    per_gene = (
        len(comparison.rows) * (n_sections + 8) + KNOTS**2 if method == "glmm" else len(comparison.rows) + n_parts
    )
    return chunks(n_genes, max(BLOCK_ELEMENTS // per_gene, 1 if method == "glmm" else 32))


def region_test(
    rng: np.random.Generator, comparison: Comparison, method: RegionMethod, shortfall: float
) -> Callable[[Array], pd.DataFrame]:
    """A function from counts (cells, genes) to `estimate`, `variance`, `df` and the test's `t`, NaN where it fails."""
    if method == "score":
        return partial(_score, comparison, shortfall)
    if method == "wald":
        return partial(_wald, comparison)
    side = group_codes(comparison.section, (comparison.columns[:, -1] > 0).astype(int))
    n_knots = np.maximum(np.bincount(side) * KNOTS // len(side), MIN_KNOTS)
    knot = spatial_clusters(rng, comparison.xy, side, n_knots)
    columns = np.column_stack([np.eye(comparison.section.max() + 1)[comparison.section], comparison.columns])
    offset = np.log(comparison.size / comparison.size.mean())
    return partial(_glmm, Field.of(columns, offset, comparison.xy, comparison.section, knot))


def typical_change(comparison: Comparison, counts: Array) -> float:
    """The mode of these genes' estimates. A few bright genes that differ move the sizes, and so all the others."""
    table = _estimates(*_fit(comparison, counts, Histogram.of(counts)))
    return float(typical(table["estimate"].to_numpy(), table["variance"].to_numpy().clip(1e-8)))


def _wald(comparison: Comparison, counts: Array) -> pd.DataFrame:
    """As GEE software has it: the plain sandwich, against the normal distribution."""
    solution, found = _fit(comparison, counts, Histogram.of(counts), bias_reduced=False)
    table = _estimates(solution, found).assign(df=np.inf, dispersion=solution.coefficients.dispersion.numpy())
    return table.assign(t=table["estimate"] / np.sqrt(table["variance"]))


def _score(comparison: Comparison, shortfall: float, counts: Array) -> pd.DataFrame:
    """The test is one step from the fit without the region; the estimate and its interval are from the fit with it."""
    histogram = Histogram.of(counts)

    def fit(with_region: bool) -> tuple[Solution, Contrasts]:
        solution, found = _fit(comparison, counts, histogram, with_region)
        from_field = (found.variance - SURELY_NOT_FIELD * found.model_variance).clamp_min(0)
        return solution, replace(found, variance=found.variance + (shortfall - 1) * from_field)

    table, (null, found) = _estimates(*fit(with_region=True)), fit(with_region=False)
    t = found.estimate / found.variance.maximum(MIN_SHARE_OF_MODEL_VARIANCE * found.model_variance).sqrt()
    return table.assign(df=found.df[:, 0].numpy(), t=torch.where(null.converged, t[:, 0], torch.nan).numpy())


def _glmm(field: Field, counts: Array) -> pd.DataFrame:
    fit = fit_field(field, torch.from_numpy(counts.T.astype(float)))
    values = torch.column_stack(
        [fit.estimate, fit.variance, fit.df, fit.estimate / fit.variance.sqrt(), fit.parameters]
    )
    names = ["estimate", "variance", "df", "t", "field_variance", "field_range", "dispersion"]
    return pd.DataFrame(values.numpy(), columns=names)


def _estimates(solution: Solution, found: Contrasts) -> pd.DataFrame:
    variance = torch.where(found.model_variance > NO_COUNTS_VARIANCE, found.model_variance, found.variance)
    estimate = torch.where(solution.converged, solution.coefficients.slopes[-1], torch.nan)
    return pd.DataFrame({"estimate": estimate.numpy(), "variance": variance[:, 0].numpy()})


def _fit(
    comparison: Comparison,
    counts: Array,
    histogram: Histogram,
    with_region: bool = True,
    bias_reduced: bool = True,
) -> tuple[Solution, Contrasts]:
    """The fit, and the region's coefficient one step from it, with clusters as the replicates."""
    section, part = comparison.section, comparison.part
    columns = np.column_stack([np.log(comparison.size), comparison.columns])
    columns -= group_means(section, columns)[section]

    def block(columns: Array, groups: Array) -> Block:
        return Block.of(CellDesign.of(columns, groups, groups, CPU), counts)

    solution = solve(
        block(columns if with_region else columns[:, :-1], section), histogram, MAX_ITER, TOLERANCE, offset=True
    )
    fit = solution.coefficients
    slopes = torch.nn.functional.pad(fit.slopes, (0, 0, 0, int(not with_region)))
    at = replace(fit, intercepts=fit.intercepts[per_group(part, section)], slopes=slopes)
    working = working_values(block(columns, part), at)
    packed, score = working.information, working.scores[0]
    kept = [0, *range(2, score.shape[1])]
    information = unpack(packed)[:, :, kept][..., kept]
    return solution, _across_clusters(comparison, information, by_gene(score[:, kept]), bias_reduced)


def _across_clusters(
    comparison: Comparison, information: torch.Tensor, score: torch.Tensor, bias_reduced: bool = True
) -> Contrasts:
    """From each part's evidence on its intercept and the columns."""
    section, cluster = (per_group(comparison.part, values) for values in (comparison.section, comparison.cluster))
    n_sections, n_columns = section.max() + 1, score.shape[-1] - 1
    matrix = np.zeros((len(section), 1 + n_columns, n_sections + n_columns))
    matrix[:, 0, :n_sections], matrix[:, 1:, n_sections:] = np.eye(n_sections)[section], np.eye(n_columns)
    if n_sections == len(section):
        # Each intercept is one part's own, so it can be absorbed there.
        ratio = information[..., 1:, :1] / (information[..., :1, :1] + 1e-9)
        information = information[..., 1:, 1:] - ratio * information[..., :1, 1:]
        score, matrix = score[..., 1:] - ratio[..., 0] * score[..., :1], matrix[:, 1:, n_sections:]
    dense, none, tested, clusters = map(torch.tensor, (matrix, np.empty((len(matrix), 0)), [-1], group_codes(cluster)))
    design = UnitDesign(dense, none, tested, clusters, bias_reduced=bias_reduced)
    return across_patients(Weighted(information, score), design)
