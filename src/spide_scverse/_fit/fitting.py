"""The fit: a pilot for what the genes of an index type share, then the other genes, then the gather."""

from functools import partial

import numpy as np
import torch

from spide_scverse._arrays import Array
from spide_scverse._fit.blocks import Estimates, estimate_genes, estimate_leak_rates
from spide_scverse._fit.centres import centred
from spide_scverse._fit.cohort import Cohort, Resources, Settings
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.gather import IndexResult, assemble
from spide_scverse._fit.levels import Levels
from spide_scverse._fit.plan import Plan
from spide_scverse._fit.record import Fit
from spide_scverse._fit.scheduler import Scheduler, Task


def run(cohort: Cohort, plan: Plan, settings: Settings, resources: Resources) -> Fit:
    scheduler, pilots, firsts, others = Scheduler(cohort, plan, settings, resources), [], [], []
    for number, index in enumerate(plan.index):
        # The pilot's block is filled up with other genes, since a wider block costs less per gene.
        rest, room = np.setdiff1d(index.reported, index.pilot), scheduler.contexts[number].block_size - len(index.pilot)
        filling, rest = np.split(rest, [max(room, 0)])
        first = np.union1d(index.pilot, filling)
        read = np.union1d(first, index.leak_genes)
        positions = read.searchsorted(index.leak_genes), read.searchsorted(first), first.searchsorted(index.pilot)
        pilots.append(Task(number, read, partial(_first_block, *positions)))
        firsts.append(first)
        others.append(rest)
    work = [np.append(pilot.genes, genes) for pilot, genes in zip(pilots, others, strict=True)]

    @torch.inference_mode()
    def begin_result(number: int, first: tuple[Estimates, Shared]) -> IndexResult:
        index, (estimates, shared) = plan.index[number], first
        levels = Levels.of(cohort, plan, index, shared.leak_rate, index.fitted)
        return IndexResult.of(cohort, index, settings.method, shared, levels, firsts[number], estimates)

    with scheduler.progress("fit", work) as bar:
        results = list(scheduler.map_then(begin_result, pilots, bar))
        blocks = [
            task
            for number, (genes, result) in enumerate(zip(others, results, strict=True))
            for task in scheduler.blocks(number, genes, partial(estimate_genes, shared=result.shared))
        ]
        for task, (estimates, _) in zip(blocks, scheduler.map(blocks, bar), strict=True):
            results[task.index].genes.append(task.genes)
            results[task.index].estimates.append(estimates)
    return centred(assemble(cohort, plan, settings, results), resources.n_jobs)


def _first_block(
    leak_genes: Array, fitted: Array, pilot: Array, context: Context, genes: Genes
) -> tuple[Estimates, Shared]:
    return estimate_genes(context, genes[fitted], Shared(estimate_leak_rates(context, genes[leak_genes]), pilot=pilot))
