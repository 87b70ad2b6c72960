"""The plan for spots. They are fitted as one index type, which the record shares out between the cell types."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from spide_scverse._arrays import Array, membership
from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._fit.parts import MIN_SHARE, is_testable
from spide_scverse._fit.plan import PILOT_GENES, IndexPlan, Plan, drawn_by_name, plan_new_fit
from spide_scverse._model import Cohort, Exclusion, Settings

# Of a gene's mean level. No type is taken to lack a gene altogether, so that a patient's counts can say otherwise.
LEAST_LEVEL = 0.02
# As a share of all the counts: a type that is much rarer than this takes the levels of the tissue at large.
PRIOR_SHARE = 1e-5


def plan_spots(cohort: Cohort, settings: Settings, n_jobs: int) -> Plan:
    assert cohort.weights is not None
    plan = plan_new_fit(replace(cohort, types=["spots"]), replace(settings, index=None), n_jobs)
    (index,), weights = plan.index, np.zeros(cohort.weights.shape)
    weights[index.cells.rows] = cohort.weights[index.cells.rows]
    size = plan.library if cohort.size is None else np.fmax(cohort.size, plan.library)
    type_totals, sums = size @ weights, np.zeros((len(cohort.types), len(cohort.genes)))
    for genes, part in cohort.counts.map(lambda spots, genes, piece: (genes, (piece.T @ weights[spots]).T)):
        sums[:, genes] += part * cohort.is_gene[genes]
    levels = _levels(weights.T * size @ weights, np.column_stack([sums, plan.depth @ weights]))
    gene_totals = levels[:, :-1] * type_totals[:, None]
    gene_totals *= sums.sum(0) / gene_totals.sum(0).clip(1e-9)

    # Depth counts each gene alike, and the weights share out the plain total, so the types' depths differ.
    depth = plan.depth / (cohort.weights @ levels[:, -1]).clip(1e-30)
    in_units = (membership(cohort.unit + 1) @ weights)[1:].T
    type_cells = np.ceil(np.pad(in_units, ((0, 0), (0, len(cohort.study.units) - in_units.shape[1])))).astype(int)
    has_genes, asked = is_testable(gene_totals)[:, index.reported].any(1), settings.index or cohort.types
    lacking = [
        Exclusion("index type", f"it holds under {MIN_SHARE:.0%} of the counts of each gene", name, name, int(n))
        for name, n, has_any in zip(cohort.types, type_cells.sum(1), has_genes, strict=True)
        if name in asked and not has_any
    ]
    if len(lacking) == len(asked):
        raise ValueError(f"No index type can be fitted ({lacking[0].name}: {lacking[0].reason}). Use coarser types.")
    return replace(
        plan,
        index=[replace(index, cells=IndexCells.of(cohort, index.cells.rows, depth, settings.sigmas))],
        depth=depth,
        type_cells=type_cells,
        gene_totals=gene_totals,
        type_totals=type_totals,
        leakage=replace(plan.leakage, from_each=np.zeros((len(cohort.types),) * 2)),
        exclusions=[replace(left, index_type=None) for left in plan.exclusions] + lacking,
    )


def pilot_for_parts(names: list[str], index: IndexPlan, n_parts: int) -> Array:
    """The parts of a spot share what the pilot sets, so fewer genes will do, if they span the range of brightness."""
    pilot = drawn_by_name(names, index.pilot)
    by_brightness = pilot[index.totals[pilot].argsort(kind="stable")]
    return np.sort(by_brightness[:: max(len(pilot) * n_parts // PILOT_GENES, 1)])


def _levels(gram: Array, sums: Array) -> Array:
    """Each type's counts per unit of size (types, columns), by non-negative least squares."""
    mean, prior = sums.sum(0) / gram.sum(), PRIOR_SHARE * gram.sum()
    root = np.linalg.cholesky(gram + prior * np.eye(len(gram)))
    whitened = np.linalg.solve(root, sums + prior * mean)
    return np.column_stack([nnls(root.T, column)[0] for column in whitened.T]) + LEAST_LEVEL * mean
