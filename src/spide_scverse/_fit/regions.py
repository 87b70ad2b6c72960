"""Compare labelled regions, with spatial clusters or a spatial field to carry the correlation between cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from spide_scverse._arrays import Array, bounds, chunks, group_codes, group_means, members, per_group
from spide_scverse._cells.block import Block
from spide_scverse._cells.clusters import spatial_clusters
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.evidence import working_values
from spide_scverse._cells.model import Design
from spide_scverse._cells.packed import by_gene, unpack
from spide_scverse._cells.solver import Solution, solve
from spide_scverse._cells.spatial_glmm import Field, fit_field
from spide_scverse._fit.cohort import RegionMethod
from spide_scverse._stats.across import Contrasts, across_patients
from spide_scverse._stats.centring import typical
from spide_scverse._stats.least_squares import UnitDesign, Weighted

CPU = torch.device("cpu")
MAX_ITER = 50
TOLERANCE = 1e-3
MIN_POOLS = 100
POOLS_PER_GROUP = 4
KNOTS = 300
MIN_KNOTS = 5
BLOCK_ELEMENTS = 2**19
# The sandwich of a side with no counts is zero, however few counts were expected there.
MIN_SHARE_OF_MODEL_VARIANCE = 0.25
NO_COUNTS_VARIANCE = 4
# The reach of the field that the score test allows for, as a share of the section's width: the upper quartile of those
# fitted to real tissue.
FAR_FIELD = 0.25
# The share of the variance of independent cells that is not put down to a field. A false call comes from a sandwich
# that is small by chance, so taking off all of it would miss weak fields.
SURELY_NOT_FIELD = 0.5
FAR_FIELD_WAVES = 1024
FAR_FIELD_CELLS = 500


@dataclass(frozen=True)
class Comparison:
    """One region against its reference: the cells of both, or pools of them, in order of section and cluster."""

    rows: Array  # (cells,): positions in the table
    xy: Array  # (cells, 2)
    section: Array  # (cells,), numbered from 0
    cluster: Array  # (cells,)
    size: Array  # (cells,)
    columns: Array  # (cells, covariates + 1): the region's indicator last

    def __getitem__(self, cells: Array) -> "Comparison":
        return Comparison(*(values[cells] for values in vars(self).values()))

    @property
    def part(self) -> Array:
        """The cells of a cluster in a section."""
        return group_codes(self.section, self.cluster)

    def pools(self) -> Array:
        """Equally many cells that differ in nothing but size, and little in that. Their sum says all that they do."""
        group = group_codes(self.part, *(np.unique(values, return_inverse=True)[1] for values in self.columns.T))
        order, sizes = np.lexsort((*self.xy.T, self.size, group)), np.bincount(group)
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[group[order]]
        n_pools = np.ceil(sizes * max(MIN_POOLS, POOLS_PER_GROUP * len(sizes)) / len(group)).astype(int)
        return group_codes(group, rank * n_pools[group] // sizes[group])

    def pooled(self, pool: Array) -> "Comparison":
        return replace(self[per_group(pool, np.arange(len(pool)))], size=np.bincount(pool, self.size))

    def df(self) -> float:
        """Those of the sandwich, were all cells alike; NaN where the region's effect cannot be told from the others."""
        information = self._information()
        return _across_clusters(self, information, torch.zeros_like(information[..., 0])).df.item()

    def shortfall(self, rng: np.random.Generator) -> float:
        """The estimate's variance over its sandwich, under a field that reaches across the clusters' borders.

        The field is a sum of waves, whose frequencies give it an exponential covariance.
        """
        quantile = (np.arange(FAR_FIELD_WAVES) + 0.5) / FAR_FIELD_WAVES
        frequency = np.sqrt(1 / quantile**2 - 1) * np.exp(2j * np.pi * rng.random(FAR_FIELD_WAVES)) / FAR_FIELD
        position = np.empty_like(self.xy)
        for rows in members(self.section):
            low, high = bounds(self.xy[rows])
            position[rows] = (self.xy[rows] - low) / max((high - low).mean(), 1e-9)
        phase = rng.uniform(0, 2 * np.pi, (self.section.max() + 1, FAR_FIELD_WAVES))
        columns, scores = np.column_stack([np.ones(len(self.rows)), self.columns]), []
        for rows in members(self.part):
            some = rows[np.lexsort(position[rows].T)][:: len(rows) // FAR_FIELD_CELLS + 1]
            angles = position[some] @ frequency.view(float).reshape(-1, 2).T + phase[self.section[rows[0]]]
            waves = torch.from_numpy(angles).cos_().numpy()
            # Sampling adds noise only to how the waves vary around their mean.
            scores.append(np.outer(waves.mean(0), columns[rows].sum(0)))
            scores[-1] += (waves - waves.mean(0)).T @ columns[some] * (len(rows) / len(some))
        information = self._information().expand(FAR_FIELD_WAVES, -1, -1, -1)
        found = _across_clusters(self, information, torch.from_numpy(np.stack(scores, 1)))
        return max(float(found.estimate.square().sum() / found.variance.sum()), 1)

    def _information(self) -> torch.Tensor:
        """Of each part (1, parts, columns, columns), were all cells alike."""
        columns = np.column_stack([np.ones(len(self.rows)), self.columns])
        return torch.tensor(np.stack([columns[rows].T @ columns[rows] for rows in members(self.part)]))[None]


Test = Callable[[Array], pd.DataFrame]


def gene_blocks(comparison: Comparison, method: RegionMethod, n_genes: int) -> list[slice]:
    n_parts, n_sections = comparison.part.max() + 1, comparison.section.max() + 1
    per_gene = (
        len(comparison.rows) * (n_sections + 8) + KNOTS**2 if method == "glmm" else len(comparison.rows) + n_parts
    )
    return chunks(n_genes, max(BLOCK_ELEMENTS // per_gene, 1 if method == "glmm" else 32))


def region_test(rng: np.random.Generator, comparison: Comparison, method: RegionMethod, shortfall: float) -> Test:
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
        return Block.of(Design.of(columns, groups, groups, CPU), counts)

    solution = solve(
        block(columns if with_region else columns[:, :-1], section), histogram, MAX_ITER, TOLERANCE, offset=True
    )
    fit = solution.coefficients
    slopes = torch.nn.functional.pad(fit.slopes, (0, 0, 0, int(not with_region)))
    at = replace(fit, intercepts=fit.intercepts[per_group(part, section)], slopes=slopes)
    packed, score = working_values(block(columns, part), at)[1:]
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
