"""The one way to work on chosen genes of each index type, a block at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Generic, TypeVar

import torch
from tqdm import tqdm

from spide_scverse._arrays import Array, chunks
from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._fit.context import Context, Genes
from spide_scverse._fit.plan import Plan
from spide_scverse._model.cohort import Cohort
from spide_scverse._model.settings import Resources, Settings
from spide_scverse._run.device import block_size, shrinking_blocks
from spide_scverse._run.scheduler import Task, progress_bar, run_tasks

Result = TypeVar("Result")


@dataclass(frozen=True)
class Request(Generic[Result]):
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

    @cached_property
    def contexts(self) -> list[Context]:
        return [self._context(index.cells) for index in self.plan.index]

    def progress(self, name: str, genes: Mapping[int, Array]) -> tqdm:
        """A bar for the work on these genes of each index type."""
        size = sum(len(self.plan.index[index].cells.rows) * len(some) for index, some in genes.items())
        return progress_bar(name, size, self.resources)

    def map(self, requests: Sequence[Request[Result]], bar: tqdm | None = None) -> Iterator[list[Result]]:
        """For each request in turn, the results of its blocks."""
        tasks = [list(self._tasks(request)) for request in requests]
        bar = tqdm(disable=True) if bar is None else bar
        results = run_tasks(self.cohort.counts, list(chain(*tasks)), self.resources, bar)
        for own in tasks:
            yield list(islice(results, len(own)))
        next(results, None)

    def _tasks(self, request: Request[Result]) -> Iterator[Task[Result]]:
        index, context = self.plan.index[request.index], self.contexts[request.index]
        for part in chunks(len(request.genes), len(request.genes) if request.in_one_block else context.block_size):
            genes, units = request.genes[part], index.cells.units
            about = genes, self.plan.profile[..., genes][units], self.plan.measured[:, genes][units]
            yield Task(index.cells.rows, genes, partial(_work, request.work, about), context, index.totals[genes])

    def _context(self, cells: IndexCells) -> Context:
        resources, device = self.resources, torch.device(self.resources.device)
        n_columns = cells.nuisance.shape[1] + cells.n_niches
        elements_per_gene = len(cells.rows) + (int(cells.stratum[-1]) + 1) * n_columns**2
        # A cluster's free memory is not known here.
        size = resources.block_size or block_size(
            elements_per_gene, torch.device("cpu") if resources.client else device
        )
        return Context(cells, self.cohort.study, self.settings, device, size, self.cohort.is_normalised)


def _work(
    work: Callable[[Context, Genes], Result], about: tuple[Array, ...], context: Context, counts: Array
) -> Result:
    genes, size = Genes(counts, *about), min(context.block_size, counts.shape[1])
    return shrinking_blocks(lambda size: work(replace(context, block_size=size), genes), size, context.device)
