"""The fit: a pilot for what the genes of an index type share, then the other genes, then the gather."""

from functools import partial

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._fit.blocks import Estimates, estimate_genes, estimate_leak_rates
from spide_scverse._fit.cohort import Cohort, Resources, Settings
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.gather import IndexResult, assemble, centred
from spide_scverse._fit.plan import Plan
from spide_scverse._fit.record import Fit
from spide_scverse._fit.scheduler import Scheduler, Task


def run(cohort: Cohort, plan: Plan, settings: Settings, resources: Resources) -> Fit:
    scheduler, pilots = Scheduler(cohort, plan, settings, resources), []
    for number, index in enumerate(plan.index):
        genes = np.union1d(index.pilot, index.leak_genes)
        positions = np.searchsorted(genes, index.leak_genes), np.searchsorted(genes, index.pilot)
        pilots.append(Task(number, genes, partial(_pilot, *positions)))
    others = [np.setdiff1d(index.reported, index.pilot) for index in plan.index]
    work = [np.append(pilot.genes, genes) for pilot, genes in zip(pilots, others, strict=True)]

    with scheduler.progress("fit", work) as bar:
        results = [
            IndexResult(shared, [index.pilot], [estimates])
            for index, (estimates, shared) in zip(plan.index, scheduler.map(pilots, bar), strict=True)
        ]
        blocks = [
            task
            for number, (genes, result) in enumerate(zip(others, results, strict=True))
            for task in scheduler.blocks(number, genes, partial(estimate_genes, shared=result.shared))
        ]
        for task, (estimates, _) in zip(blocks, scheduler.map(blocks, bar), strict=True):
            results[task.index].genes.append(task.genes)
            results[task.index].estimates.append(estimates)
    return centred(assemble(cohort, plan, settings, results, resources))


def _pilot(leak_genes: Array, pilot: Array, context: Context, genes: Genes) -> tuple[Estimates, Shared]:
    return estimate_genes(context, genes[pilot], estimate_leak_rates(context, genes[leak_genes]))
