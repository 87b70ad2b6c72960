"""Run the comparisons of regions over blocks of genes, and make their table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import call

import numpy as np
import pandas as pd

from spide_scverse._analyses.regions.statistics import expected_df, gene_blocks, region_test, shortfall, typical_change
from spide_scverse._arrays import Array, group_means, labelled
from spide_scverse._cells.region_parts import pooled, pools
from spide_scverse._cells.survey import libraries_and_totals
from spide_scverse._fit.plan import PILOT_GENES, drawn_by_name
from spide_scverse._model import MIN_SANDWICH_DF, Comparison, Counts, Exclusion, RegionMethod, Resources
from spide_scverse._results.columns import ALPHA, inference_columns
from spide_scverse._run.scheduler import BYTES_PER_READ, Task, progress_bar, run_tasks
from spide_scverse._stats.combining import student_errors, student_pvalue

# The counts that set the typical gene's change are held at once.
PILOT_ELEMENTS = 2**26


@dataclass(frozen=True)
class RegionCounts:
    """For the scheduler: the counts of a comparison's cells, or the totals of its pools."""

    counts: Counts
    pool_totals: Array | None  # (pools, genes)
    bytes_per_gene: int
    is_lazy: bool = False

    def read(self, selections: Sequence[tuple[Array, Array]]) -> list[Array]:
        genes = np.concatenate([some for _, some in selections])
        together = self.counts.read(selections[0][0], genes) if self.pool_totals is None else self.pool_totals[:, genes]
        return np.split(together, np.cumsum([len(some) for _, some in selections])[:-1], 1)


@dataclass(frozen=True)
class RegionRun:
    counts: Counts
    genes: list[str]
    asked: Array  # (genes,) mask
    panel: Array  # (genes,) mask of those that set the typical gene's change; none, to take the sizes as they are
    method: RegionMethod
    in_spatial_blocks: bool  # the clusters are spatial blocks, not patients
    min_counts: int
    resources: Resources
    seed: int

    def compare_all(
        self, comparisons: Iterable[tuple[str, str, Comparison]]
    ) -> tuple[list[pd.DataFrame], list[Exclusion]]:
        """From each region, its contrast's name and its comparison: a table for each, and what was left out."""
        tables, untested, exclusions = [], [], []
        for region, contrast, comparison in comparisons:
            inside = comparison.columns[:, -1] > 0
            if reason := _why_untestable(comparison, self.method):
                untested.append(Exclusion("region", reason, region, n_cells=int(inside.sum())))
                continue
            table, untested_genes = self._compare(comparison, contrast)
            table.insert(1, "region", labelled(np.zeros(len(table), int), [region]))
            table.insert(2, "contrast", labelled(np.zeros(len(table), int), [contrast]))
            tables.append(table.assign(n_clusters=len(set(comparison.cluster[inside]))))
            exclusions += untested_genes
        return tables, untested + exclusions

    def _compare(self, comparison: Comparison, name: str) -> tuple[pd.DataFrame, list[Exclusion]]:
        """The tested genes, and the others."""
        pool = pools(comparison)
        group = np.full(self.counts.shape[0], -1)
        group[comparison.rows] = pool
        # Continuous covariates leave nothing to pool, and then the totals would be the whole matrix, dense.
        is_pooled = self.method == "score" and (pool.max() + 1) * len(self.genes) * 8 < BYTES_PER_READ
        if not is_pooled:
            group[comparison.rows] = 0
        everything = np.ones(self.counts.shape[1], bool)
        totals = libraries_and_totals(self.counts, everything, group, group.max() + 1, np.zeros_like(group))[1]
        gene_totals = totals.sum(0)
        genes = np.flatnonzero(self.asked & (gene_totals >= self.min_counts))
        if len(genes) == 0:
            raise ValueError(f"No gene has min_counts={self.min_counts} counts in the cells of {name!r}. Lower it.")
        fitted = pooled(comparison, pool) if is_pooled else comparison
        source = RegionCounts(self.counts, totals if is_pooled else None, len(fitted.rows) * self.counts.dtype.itemsize)
        panel = np.flatnonzero(self.panel & (gene_totals >= self.min_counts))
        if len(panel):
            pilot = np.sort(
                drawn_by_name(self.genes, panel)[: np.clip(PILOT_ELEMENTS // len(fitted.rows), 32, PILOT_GENES)]
            )
            change = typical_change(fitted, *source.read([(fitted.rows, pilot)]))
            fitted = replace(fitted, size=fitted.size * np.exp(change * fitted.columns[:, -1]))
        rng = np.random.default_rng(self.seed)
        allowance = shortfall(rng, comparison) if self.in_spatial_blocks and self.method == "score" else 1
        test = region_test(rng, fitted, self.method, allowance)
        tasks = [Task(fitted.rows, genes[part], call, test) for part in gene_blocks(fitted, self.method, len(genes))]
        with progress_bar("regions", sum(task.size for task in tasks), self.resources) as bar:
            found = pd.concat(run_tasks(source, tasks, self.resources, bar)).set_axis(genes)

        failed = found[["estimate", "variance", "t"]].isna().any(axis=1)
        reasons = {
            f"fewer than {self.min_counts} counts in {name}": np.setdiff1d(np.flatnonzero(self.asked), genes),
            f"the fit did not converge in {name}": genes[failed],
        }
        left_out = [Exclusion("gene", reason, self.genes[gene]) for reason, some in reasons.items() for gene in some]
        return self._table(found[~failed], gene_totals / len(comparison.rows)), left_out

    def _table(self, found: pd.DataFrame, mean_count: Array) -> pd.DataFrame:
        estimate, variance, df, t = (found.pop(name).to_numpy() for name in ("estimate", "variance", "df", "t"))
        pvalue = student_pvalue(t, np.ones_like(t), df)
        error, half_width = student_errors(variance, df.clip(max=1e9), ALPHA)
        columns = {
            "gene": labelled(found.index.to_numpy(), self.genes),
            **inference_columns(estimate, error, half_width, df, pvalue, sign=t, log2fc=estimate / np.log(2)),
            "mean_count": mean_count[found.index],
        }
        return pd.DataFrame(columns, found.index).join(found)


def _why_untestable(comparison: Comparison, method: str) -> str | None:
    inside = comparison.columns[:, -1:]
    if not (inside - group_means(comparison.section, inside)[comparison.section]).any():
        return "it shares no section with its reference, and regions are compared within sections"
    df = expected_df(comparison)
    if np.isnan(df):
        return "the covariates determine it; leave them out"
    if df < MIN_SANDWICH_DF and method != "glmm":
        return "it or its reference lies in too few clusters; join regions, add sections, or use method='glmm'"
    return None
