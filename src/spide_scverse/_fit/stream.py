"""The one way to work on chosen genes of each index type, a block at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from spide_scverse._arrays import Array, chunks
from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._cells.survey import sums_of_runs
from spide_scverse._fit.context import Context, Genes
from spide_scverse._fit.leakage import CountSource, Piece
from spide_scverse._fit.parts import MAX_PARTS
from spide_scverse._fit.plan import PILOT_GENES, Plan
from spide_scverse._messages import listed
from spide_scverse._model import Cohort, Resources, Settings, of_kind
from spide_scverse._run.device import block_size, shrinking_blocks
from spide_scverse._run.scheduler import BYTES_PER_READ, Task, progress_bar, run_tasks
from spide_scverse._stats.packed_errors import MAX_CLUSTERS

# A task holds two copies of its counts, and more genes than this gain less than that memory costs.
SCREENED_BLOCKS, SCREENED_GENES = 6, 1024
CHANGED = "The counts or genes have changed since the fit: {} may have been renamed. Restore them, or refit."
# Zarr reads a store that is not there as zeros.
UNSEEN = (
    "A Dask worker read other counts than this process did, so it does not see the same store. Open the store by an "
    "absolute path on a file system that all the workers share, or load the counts into memory."
)


@dataclass(frozen=True)
class Request[Result]:
    index: int  # a position in the plan
    genes: Array  # ascending positions in the panel
    work: Callable[[Context, Genes], Result]  # picklable
    in_one_block: bool = False


@dataclass(frozen=True)
class Stream:
    cohort: Cohort
    plan: Plan
    settings: Settings
    resources: Resources
    room_for_errors: float = 0  # in bytes, for the patients' parts in the errors of all the estimates

    @cached_property
    def source(self) -> CountSource:
        return CountSource.of(self.cohort, self.plan, self.resources.n_jobs)

    @cached_property
    def error_bytes(self) -> int:
        """For each estimate, or 0 where there is no room."""
        study, n_rows = self.cohort.study, sum(len(index.fitted) for index in self.plan.index)
        n_estimates = n_rows * (1 + len(study.contrasts)) * len(self.settings.sigmas) * len(self.cohort.niches)
        n_estimates *= 1 if self.cohort.weights is None else MAX_PARTS
        n_bytes = 1 + min(int(study.patient.max()) + 1, MAX_CLUSTERS)
        return n_bytes * (n_estimates * n_bytes <= self.room_for_errors)

    def genes_per_task(self, index: int) -> int:
        """Several blocks share the exact algebra for their few promising genes, as far as one read holds them."""
        context, in_a_read = self.contexts[index], max(BYTES_PER_READ // self.source.bytes_per_gene, PILOT_GENES)
        together = min(context.block_size * SCREENED_BLOCKS, SCREENED_GENES) * context.is_screened
        return min(max(context.block_size, together), in_a_read)

    @cached_property
    def contexts(self) -> list[Context]:
        return [self._context(index.cells) for index in self.plan.index]

    def progress(self, name: str, genes: Mapping[int, Array]) -> tqdm:
        """A bar for the work on these genes of each index type."""
        size = sum(len(self.plan.index[index].cells.rows) * len(some) for index, some in genes.items())
        return progress_bar(name, size, self.resources)

    def map[Result](self, requests: Sequence[Request[Result]], bar: tqdm | None = None) -> list[list[Result]]:
        """For each request, the results of its blocks."""
        tasks, bar = list(map(self._tasks, requests)), tqdm(disable=True) if bar is None else bar
        results = iter(run_tasks(self.source, list(chain(*tasks)), self.resources, bar))
        return [list(islice(results, len(own))) for own in tasks]

    def _tasks[Result](self, request: Request[Result]) -> list[Task[Result]]:
        index, context, tasks = self.plan.index[request.index], self.contexts[request.index], []
        complaint = CHANGED if self.resources.client is None else UNSEEN
        size = len(request.genes) if request.in_one_block else self.genes_per_task(request.index)
        for part in chunks(len(request.genes), size):
            genes = request.genes[part]
            measured = self.plan.measured[:, genes][index.cells.units]
            expected = pd.Series(index.totals[genes], [self.cohort.genes[gene] for gene in genes])
            work = partial(_work, request.work, genes, measured, self.plan.gene_totals[:, genes], expected, complaint)
            tasks.append(Task(index.cells.rows, genes, work, context))
        return tasks

    def _context(self, cells: IndexCells) -> Context:
        resources, device = self.resources, torch.device(self.resources.device)
        weights = None if self.cohort.weights is None else self.cohort.weights[cells.rows]
        n_parts, n_niches = 1 if weights is None else MAX_PARTS, len(of_kind(self.cohort.niches, "type"))
        elements_per_gene = n_parts * cells.elements_per_gene(n_parts * n_niches)
        # A cluster's free memory is not known here.
        size = resources.block_size or block_size(
            elements_per_gene, torch.device("cpu") if resources.client else device
        )
        cohort, n_genes = self.cohort, int(self.cohort.is_gene.sum())
        return Context(
            cells,
            cohort.study,
            self.settings,
            device,
            size,
            cohort.is_normalised,
            cohort.types[cells.cell_type] if weights is None else None,
            cohort.niches,
            n_genes,
            self.error_bytes,
            weights,
        )


def _work[Result](
    work: Callable[[Context, Genes], Result],
    positions: Array,
    measured: Array,
    by_type: Array,
    expected: pd.Series,
    complaint: str,
    context: Context,
    piece: Piece,
) -> Result:
    counts, *leaked = piece.arrays()
    totals, *leaked_totals = (sums_of_runs(values, context.cells.unit) for values in (counts, *leaked))
    found = abs(counts).sum(0, float) if context.is_normalised else totals.sum(0)
    if len(changed := expected.index[~np.isclose(found, expected, 1e-4)]):
        raise ValueError(complaint.format(listed(changed)))
    genes = Genes(
        positions, measured, counts, next(iter(leaked), None), totals, sum(leaked_totals, 0 * totals), by_type
    )
    size = min(context.block_size, len(positions))
    return shrinking_blocks(lambda size: work(replace(context, block_size=size), genes), size, context.device)
