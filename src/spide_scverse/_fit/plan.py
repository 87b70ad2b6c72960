"""Decide which cells and genes of each index type are fitted, and note what is left out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np

from spide_scverse._arrays import Array, members
from spide_scverse._cells.contact import reach
from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._cells.survey import depths_and_detection, libraries, libraries_and_totals
from spide_scverse._fit.panel import MIN_GENES, check_enough_genes, counts_outside, measured_genes
from spide_scverse._messages import listed
from spide_scverse._model.cohort import Cohort
from spide_scverse._model.notes import Exclusion
from spide_scverse._model.settings import Settings
from spide_scverse._run.threads import largest_first
from spide_scverse._stats.centring import FADE_GENES, FADE_PICKED_GENES

PILOT_GENES = 256
LEAK_GENES = 64
DETECTED_SHARE = 0.1
MIN_DETECTED_IF_NAMED = 10


@dataclass(frozen=True)
class IndexPlan:
    """Gene lists are ascending positions in the panel."""

    cells: IndexCells
    unit_depth: Array  # (units,): the depths of all the type's cells, summed
    mean_count: Array  # (all genes,), where the gene is measured
    totals: Array  # (all genes,): the sum of the cells' absolute values
    detected: Array  # (all genes,): the share of cells with a count, where the gene is measured
    reported: Array
    background: Array
    pilot: Array  # these set the variance of slopes between patients
    leak_genes: Array  # these set the leakage rates

    @property
    def fitted(self) -> Array:
        return np.union1d(self.reported, self.pilot)


@dataclass(frozen=True)
class Plan:
    index: list[IndexPlan]
    library: Array  # (cells,)
    type_cells: Array  # (types, units): cells with counts
    totals: Array  # (types, units, genes)
    type_totals: Array  # (types,): over the whole panel
    totalled_cells: Array  # (types, units): those that lack a covariate as well
    profile: Array  # (units, types, genes): each gene's share of the counts
    measured: Array  # (units, genes): in all of the unit's sections
    centring: Array  # the numbers of genes between which centring fades in
    n_depth_genes: int | None  # None where depth does not come from the table's genes
    exclusions: list[Exclusion]


def make_plan(cohort: Cohort, settings: Settings, n_jobs: int) -> Plan:
    n_types, n_units = len(cohort.types), len(cohort.study.units)
    group = np.where(cohort.unit >= 0, cohort.cell_type * n_units + cohort.unit, -1)
    section = np.where(group >= 0, cohort.section, -1)
    library, totals, seen = libraries_and_totals(cohort.counts, cohort.is_gene, group, n_types * n_units, section)
    totals = totals.reshape(n_types, n_units, -1)
    gene_totals = abs(totals).sum(1)

    def by_type_and_unit(values: Array) -> Array:
        return np.bincount(group + 1, values, 1 + n_types * n_units)[1:].reshape(n_types, n_units)

    in_section = measured_genes(seen, _table(section, cohort.cell_type, library, n_types), gene_totals)
    measured = _table(section, cohort.unit, np.ones(len(section)), n_units).T @ ~in_section == 0
    depth_genes = cohort.is_gene & in_section.all(0)
    n_depth_genes = int((gene_totals.any(0) & depth_genes).sum())
    given_depth = _given_depth(cohort, settings, library, n_depth_genes)
    if given_depth is None:
        has_depth = (library if in_section.all() else libraries(cohort.counts, depth_genes)) != 0
    else:
        has_depth = given_depth > 0

    usable = (cohort.stratum >= 0) & has_depth
    type_cells, with_counts = (by_type_and_unit(mask).astype(int) for mask in (usable, has_depth))
    fitted, exclusions = _fitted_units(cohort, settings, type_cells)
    if n_empty := int(((cohort.stratum >= 0) & ~has_depth).sum()):
        exclusions.append(Exclusion("cells", "no counts", n_cells=n_empty))
    exclusions += _unmeasured(cohort, in_section)

    index_type = np.where(usable & fitted.ravel()[group], cohort.cell_type, -1)
    unmeasured_cells = _table(section, index_type, index_type >= 0, n_types).T @ ~in_section
    n_cells = (with_counts * fitted).sum(1, keepdims=True) - unmeasured_cells
    mean_count = np.einsum("ku,kug->kg", fitted, totals) / n_cells.clip(1)
    gene_weights = depth_genes / (abs(mean_count) + 1)
    depth, index_totals, n_detected = depths_and_detection(cohort.counts, index_type, gene_weights)
    if given_depth is None:
        unit_depth = np.einsum("kug,kg->ku", totals, gene_weights)
    else:
        depth, unit_depth = given_depth, by_type_and_unit(given_depth)

    size = library if cohort.size is None or cohort.is_normalised else np.fmax(cohort.size, library)
    contact, unit_totals = reach(cohort.xy, section, cohort.cell_type, size, n_types, n_jobs), by_type_and_unit(size)
    type_totals, one_cell = unit_totals.sum(1, keepdims=True), 1 / with_counts.sum(1, keepdims=True).clip(1)
    # One typical cell of each type is added to every unit, which gives a profile where the unit has none.
    profile = abs(totals) + (gene_totals * one_cell)[:, None] * measured
    profile /= (unit_totals + type_totals * one_cell).clip(1e-9)[..., None]

    def plan_index(rows: Array) -> IndexPlan:
        cells = IndexCells.of(cohort, rows, depth, contact, settings.sigmas)
        k, leaked = cells.cell_type, cells.reach.mean(0) @ (gene_totals / type_totals.clip(1e-9))
        mean, with_count = abs(mean_count[k]).clip(1e-6), n_detected[k] * cohort.is_gene
        n_measured = (len(rows) - unmeasured_cells[k]).clip(1)
        genes = _choose_genes(cohort, settings, mean, with_count, n_measured, leaked * depth_genes)
        return IndexPlan(cells, unit_depth[k, cells.units], mean, index_totals[k], with_count / n_measured, *genes)

    plans = []
    for plan in largest_first(plan_index, [rows for rows in members(index_type) if len(rows)], n_jobs):
        if len(plan.reported):
            plans.append(plan)
        else:
            name, reason = cohort.types[plan.cells.cell_type], "no gene asked for is detected in enough cells"
            exclusions.append(Exclusion("index type", reason, name, name, len(plan.cells.rows)))
    return Plan(
        index=plans,
        library=library,
        type_cells=type_cells,
        totals=totals,
        type_totals=type_totals[:, 0],
        totalled_cells=with_counts,
        profile=profile.swapaxes(0, 1).astype(np.float32),
        measured=measured,
        centring=FADE_GENES if cohort.size is None or given_depth is None else FADE_PICKED_GENES,
        n_depth_genes=n_depth_genes if given_depth is None else None,
        exclusions=exclusions,
    )


def plan_new_fit(cohort: Cohort, settings: Settings, n_jobs: int) -> Plan:
    plan = make_plan(cohort, settings, n_jobs)
    if plan.n_depth_genes is not None:
        check_enough_genes(plan.n_depth_genes)
        plan = without_narrow_types(plan, cohort.types)
    check_something_to_fit(plan)
    return plan


def check_something_to_fit(plan: Plan) -> None:
    if not plan.index:
        reasons = "; ".join(f"{left.name}: {left.reason}" for left in plan.exclusions if left.kind == "index type")
        raise ValueError(f"No index type can be fitted ({reasons}). Use coarser types, or lower the thresholds.")


def without_narrow_types(plan: Plan, types: list[str]) -> Plan:
    """Leave out the index types whose depth rests on the few genes that they express."""
    kept, exclusions = [], list(plan.exclusions)
    for index in plan.index:
        in_depth = index.mean_count / (index.mean_count + 1)
        if len(index.background) >= MIN_GENES or in_depth[index.background].sum() < in_depth.sum() / 4:
            kept.append(index)
        else:
            name = types[index.cells.cell_type]
            reason = f"it expresses {len(index.background)} genes, and it takes {MIN_GENES} to set its depth"
            exclusions.append(Exclusion("index type", reason, name, name, len(index.cells.rows)))
    return replace(plan, index=kept, exclusions=exclusions)


def _table(section: Array, column: Array, values: Array, n_columns: int) -> Array:
    """Sum a value per cell by section and another code. A negative code is none."""
    kept = (section >= 0) & (column >= 0)
    sums = np.bincount((section * n_columns + column)[kept], values[kept], (section.max() + 1) * n_columns)
    return sums.reshape(-1, n_columns)


def _given_depth(cohort: Cohort, settings: Settings, library: Array, n_genes: int) -> Array | None:
    """Each cell's depth, where the table's own genes cannot set it. Normalised values can do without one."""
    if cohort.size is None:
        return np.ones(len(library)) if cohort.is_normalised and n_genes < MIN_GENES else None
    if cohort.is_normalised:
        return np.nan_to_num(cohort.size)
    return counts_outside(cohort.size, library, n_genes, settings.size_key)


def _unmeasured(cohort: Cohort, measured: Array) -> Iterator[Exclusion]:
    for gene in np.flatnonzero(~measured.all(0)):
        names = dict.fromkeys(cohort.section_names[np.flatnonzero(~measured[:, gene])])
        yield Exclusion("gene", f"not measured in {listed(names)}", cohort.genes[gene])


def _fitted_units(cohort: Cohort, settings: Settings, type_cells: Array) -> tuple[Array, list[Exclusion]]:
    """Which units are fitted in each type (types, units)."""
    fitted, exclusions = type_cells >= settings.min_cells, []
    for k, name in enumerate(cohort.types):
        n_patients, n_cells = len(set(cohort.study.patient[fitted[k]])), int(type_cells[k].sum())
        if settings.index is not None and name not in settings.index:
            fitted[k] = False
        elif n_patients < settings.min_samples:
            reason = (
                f"{n_patients} patients have {settings.min_cells} cells or more; min_samples is {settings.min_samples}"
            )
            exclusions.append(Exclusion("index type", reason, name, name, n_cells))
            fitted[k] = False
        else:
            for unit in np.flatnonzero(~fitted[k]):
                sample, condition = cohort.study.units[["sample", "condition"]].iloc[unit]
                reason = f"fewer than {settings.min_cells} cells of the type" + (f" ({condition})" if condition else "")
                exclusions.append(Exclusion("patient", reason, sample, name, int(type_cells[k, unit])))
    return fitted, exclusions


def drawn_by_name(names: list[str], genes: Array, n: int) -> Array:
    """A checksum of the name draws the same genes whatever their order, and favours none."""
    lots = [crc32(names[gene].encode()) for gene in genes]
    return np.sort(genes[np.argsort(lots)[:n]])


def _choose_genes(
    cohort: Cohort, settings: Settings, mean_count: Array, detected: Array, n_cells: Array, leaked: Array
) -> tuple[Array, Array, Array, Array]:
    """The reported genes, the background, the pilot and the genes that set the leakage rates."""
    enough = np.clip(DETECTED_SHARE * n_cells, 1, settings.min_detected)
    eligible = np.flatnonzero(detected >= enough)
    pilot = drawn_by_name(cohort.genes, eligible, PILOT_GENES)
    leak_information = leaked[eligible] ** 2 / (mean_count[eligible] * (1 + 0.3 * mean_count[eligible]))
    n_leak_genes = LEAK_GENES if settings.leakage and not settings.is_linear else 0
    leak_genes = np.sort(eligible[np.argsort(-leak_information)[:n_leak_genes]])
    if settings.genes is None:
        return eligible, eligible, pilot, leak_genes
    is_named = np.isin(cohort.genes, settings.genes)
    named = np.flatnonzero(is_named & (detected >= enough.clip(max=MIN_DETECTED_IF_NAMED)))
    return named, pilot, pilot if len(pilot) else named, leak_genes
