"""Decide which cells and genes of each index type are fitted, and note what is left out."""

from dataclasses import dataclass
from zlib import crc32

import numpy as np

from spide_scverse._arrays import Array, members, shares
from spide_scverse._cells.contact import reach
from spide_scverse._cells.survey import depths_and_detection, libraries_and_totals
from spide_scverse._fit.cohort import Cohort, Settings
from spide_scverse._fit.index_cells import IndexCells
from spide_scverse._fit.record import Exclusion
from spide_scverse._threads import largest_first

PILOT_GENES = 256
LEAK_GENES = 64
DETECTED_SHARE = 0.1
MIN_DETECTED_IF_NAMED = 10


@dataclass(frozen=True)
class IndexPlan:
    """Gene lists are ascending positions in the panel."""

    cells: IndexCells
    mean_count: Array  # (all genes,)
    detected: Array  # (all genes,): cells with a count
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
    totalled_cells: Array  # (types, units): those that lack a covariate as well
    profile: Array  # (units, types, genes): each gene's share of the counts
    exclusions: list[Exclusion]


def make_plan(cohort: Cohort, settings: Settings, n_jobs: int) -> Plan:
    n_types, n_units = len(cohort.types), len(cohort.study.units)
    group = np.where(cohort.unit >= 0, cohort.cell_type * n_units + cohort.unit, -1)
    library, totals = libraries_and_totals(cohort.counts, cohort.is_gene, group, n_types * n_units)
    totals = totals.reshape(n_types, n_units, -1)

    def count_cells(mask: Array) -> Array:
        return np.bincount(group[mask], minlength=n_types * n_units).reshape(n_types, n_units)

    usable = (cohort.stratum >= 0) & (library > 0)
    type_cells, with_counts = count_cells(usable), count_cells((group >= 0) & (library > 0))
    fitted, exclusions = _fitted_units(cohort, settings, type_cells)
    if n_empty := int(((cohort.stratum >= 0) & (library == 0)).sum()):
        exclusions.append(Exclusion("cells", "no counts", n_cells=n_empty))

    mean_count = np.einsum("ku,kug->kg", fitted, totals) / (with_counts * fitted).sum(1, keepdims=True).clip(1)
    index_type = np.where(usable & fitted.ravel()[group], cohort.cell_type, -1)
    depth, detected = depths_and_detection(cohort.counts, index_type, cohort.is_gene / (abs(mean_count) + 1))
    contact = reach(cohort.xy, np.where(group >= 0, cohort.section, -1), cohort.cell_type, library, n_types, n_jobs)
    gene_totals = abs(totals).sum(1)
    # One typical cell of each type is added to every unit, which gives a profile where the unit has none.
    profile = (
        shares(abs(totals) + (gene_totals / with_counts.sum(1, keepdims=True).clip(1))[:, None])
        .swapaxes(0, 1)
        .astype(np.float32)
    )

    def plan_index(rows: Array) -> IndexPlan:
        cells = IndexCells.of(cohort, rows, depth, contact, settings.sigmas)
        mean, leaked = abs(mean_count[cells.cell_type]).clip(1e-6), cells.reach.mean(0) @ shares(gene_totals)
        return _choose_genes(cohort, settings, cells, mean, detected[cells.cell_type] * cohort.is_gene, leaked)

    plans = []
    for plan in largest_first(plan_index, [rows for rows in members(index_type) if len(rows)], n_jobs):
        if len(plan.reported):
            plans.append(plan)
        else:
            name, reason = cohort.types[plan.cells.cell_type], "no gene asked for is detected in enough cells"
            exclusions.append(Exclusion("index type", reason, name, name, len(plan.cells.rows)))
    return Plan(plans, library, type_cells, totals, with_counts, profile, exclusions)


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


def _choose_genes(
    cohort: Cohort, settings: Settings, cells: IndexCells, mean_count: Array, detected: Array, leaked: Array
) -> IndexPlan:
    enough = max(min(settings.min_detected, DETECTED_SHARE * len(cells.rows)), 1)
    eligible = np.flatnonzero(detected >= enough)
    # A checksum of the name draws the same genes whatever their order, and favours none.
    lots = [crc32(cohort.genes[gene].encode()) for gene in eligible]
    pilot = np.sort(eligible[np.argsort(lots)[:PILOT_GENES]])
    leak_information = leaked[eligible] ** 2 / (mean_count[eligible] * (1 + 0.3 * mean_count[eligible]))
    n_leak_genes = LEAK_GENES if settings.leakage and not settings.is_linear else 0
    leak_genes = np.sort(eligible[np.argsort(-leak_information)[:n_leak_genes]])
    if settings.genes is None:
        return IndexPlan(cells, mean_count, detected, eligible, eligible, pilot, leak_genes)
    named = np.flatnonzero(np.isin(cohort.genes, settings.genes) & (detected >= min(enough, MIN_DETECTED_IF_NAMED)))
    return IndexPlan(cells, mean_count, detected, named, pilot, pilot if len(pilot) else named, leak_genes)
