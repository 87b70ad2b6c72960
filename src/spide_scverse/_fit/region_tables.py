"""Run the comparisons of regions over blocks of genes, and make their table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from tqdm import tqdm

from spide_scverse._arrays import Array, labelled
from spide_scverse._cells.survey import Counts, group_totals
from spide_scverse._fit.cohort import RegionMethod, Resources
from spide_scverse._fit.plan import PILOT_GENES, drawn_by_name
from spide_scverse._fit.record import Exclusion
from spide_scverse._fit.regions import Comparison, gene_blocks, region_test, typical_change
from spide_scverse._fit.scheduler import BAR_FORMAT, BYTES_PER_READ, reads
from spide_scverse._fit.tables import ALPHA
from spide_scverse._fit.workers import threads
from spide_scverse._stats.combining import signed_statistic, student_errors, student_pvalue
from spide_scverse._stats.fdr import benjamini_hochberg

PILOT_ELEMENTS = 2**26


@dataclass(frozen=True)
class RegionRun:
    counts: Counts
    genes: list[str]
    asked: Array  # (genes,) mask
    panel: Array  # (genes,) mask of those that set the typical gene's change; none, to take the sizes as they are
    method: RegionMethod
    in_blocks: bool  # the clusters are spatial blocks, not patients
    min_counts: int
    resources: Resources
    seed: int

    def compare(self, comparison: Comparison, name: str) -> tuple[pd.DataFrame, list[Exclusion]]:
        """The tested genes, and the others."""
        pool = comparison.pools()
        group = np.full(self.counts.shape[0], -1)
        group[comparison.rows] = pool
        # Continuous covariates leave nothing to pool, and then the totals would be the whole matrix, dense.
        is_pooled = self.method == "score" and (pool.max() + 1) * len(self.genes) * 8 < BYTES_PER_READ
        if not is_pooled:
            group[comparison.rows] = 0
        totals = group_totals(self.counts, group, group.max() + 1)
        gene_totals = totals.sum(0)
        genes = np.flatnonzero(self.asked & (gene_totals >= self.min_counts))
        if len(genes) == 0:
            raise ValueError(f"No gene has min_counts={self.min_counts} counts in the cells of {name!r}. Lower it.")
        fitted = comparison.pooled(pool) if is_pooled else comparison
        panel = np.flatnonzero(self.panel & (gene_totals >= self.min_counts))
        if len(panel):
            pilot = drawn_by_name(self.genes, panel, max(min(PILOT_GENES, PILOT_ELEMENTS // len(fitted.rows)), 32))
            counts = totals[:, pilot] if is_pooled else self.counts.read([(fitted.rows, pilot)])[0]
            change = typical_change(fitted, counts)
            fitted = replace(fitted, size=fitted.size * np.exp(change * fitted.columns[:, -1]))
        blocks = [genes[part] for part in gene_blocks(fitted, self.method, len(genes))]
        batches = [[totals[:, block] for block in blocks]] if is_pooled else self._read(fitted, blocks)
        rng = np.random.default_rng(self.seed)
        shortfall = comparison.shortfall(rng) if self.in_blocks and self.method == "score" else 1
        test = region_test(rng, fitted, self.method, shortfall)
        with threads(self.resources) as workers:
            parts = (part for batch in batches for part in workers.map(test, batch))
            bar = tqdm(
                parts, "regions", len(blocks), leave=False, disable=not self.resources.progress, bar_format=BAR_FORMAT
            )
            found = pd.concat(bar).set_axis(genes)

        failed = found[["estimate", "variance", "t"]].isna().any(axis=1)
        reasons = {
            f"fewer than {self.min_counts} counts in {name}": np.setdiff1d(np.flatnonzero(self.asked), genes),
            f"the fit did not converge in {name}": genes[failed],
        }
        left_out = [Exclusion("gene", reason, self.genes[gene]) for reason, some in reasons.items() for gene in some]
        return self._table(found[~failed], gene_totals / len(comparison.rows)), left_out

    def _read(self, comparison: Comparison, blocks: list[Array]) -> Iterator[list[Array]]:
        for numbers in reads(self.counts, (len(comparison.rows) * len(block) for block in blocks)):
            yield self.counts.read([(comparison.rows, blocks[i]) for i in numbers])

    def _table(self, found: pd.DataFrame, mean_count: Array) -> pd.DataFrame:
        estimate, variance, df, t = (found.pop(name).to_numpy() for name in ("estimate", "variance", "df", "t"))
        pvalue, (error, half_width) = (
            student_pvalue(t, np.ones_like(t), df),
            student_errors(variance, df.clip(max=1e9), ALPHA),
        )
        columns = {
            "gene": labelled(found.index.to_numpy(), self.genes),
            "estimate": estimate,
            "se": error,
            "ci_low": estimate - half_width,
            "ci_high": estimate + half_width,
            "log2fc": estimate / np.log(2),
            "stat": signed_statistic(pvalue, t),
            "df": df,
            "pvalue": pvalue,
            "qvalue": benjamini_hochberg(pvalue),
            "mean_count": mean_count[found.index],
        }
        return pd.DataFrame(columns, found.index).join(found)
