"""Decide which cells and genes of each index type are fitted, and note what is left out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from zlib import crc32

import numpy as np

from spide_scverse._arrays import Array, cross_table, members, middle
from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._cells.steady_depth import steady_depth
from spide_scverse._cells.survey import depths_and_detection, libraries, libraries_and_totals
from spide_scverse._cells.transfer import Transfer
from spide_scverse._fit.panel import (
    MAX_MARKERS,
    MIN_GENES,
    NO_CENTRING,
    check_enough_genes,
    counts_outside,
    measured_genes,
)
from spide_scverse._messages import listed
from spide_scverse._model import Cohort, Exclusion, Leakage, Settings, of_kind
from spide_scverse._run.threads import largest_first
from spide_scverse._stats.centring import FADE_GENES, FADE_PICKED_GENES

# Enough to set what the genes share, to a few percent.
PILOT_GENES = 256
# Where a type has few cells, this share of them will do in place of `min_detected`.
DETECTED_SHARE = 0.1
MIN_DETECTED_IF_NAMED = 10


@dataclass(frozen=True)
class IndexPlan:
    """Gene lists are ascending positions in the panel."""

    cells: IndexCells
    mean_count: Array  # (all genes,), where the gene is measured
    totals: Array  # (all genes,): the sum of the cells' absolute values
    detected: Array  # (all genes,): the share of cells with a count, where the gene is measured
    reported: Array
    background: Array
    pilot: Array  # these set the variance of slopes between patients
    is_asked: bool = True  # otherwise it is fitted only as a ligand's sender, and nothing is reported

    @property
    def fitted(self) -> Array:
        return np.union1d(self.reported, self.pilot)


@dataclass(frozen=True)
class Plan:
    index: list[IndexPlan]
    depth: Array  # (cells,): 0 for a cell that has no counts or lacks a label
    type_cells: Array  # (types, units): cells with a depth
    gene_totals: Array  # (types, genes)
    type_totals: Array  # (types,): over the whole panel
    measured: Array  # (units, genes): in all of the unit's sections
    centring: Array  # the numbers of genes between which centring fades in
    leakage: Leakage
    transfer: Transfer | None = None
    library: Array = field(default_factory=lambda: np.empty(0))  # (cells,)
    exclusions: list[Exclusion] = field(default_factory=list)


def plan_new_fit(cohort: Cohort, settings: Settings, n_jobs: int) -> Plan:
    """With nothing leaked, as yet."""
    n_types, n_units = len(cohort.types), len(cohort.study.units)
    group = np.where(cohort.unit >= 0, cohort.cell_type * n_units + cohort.unit, -1)
    section = np.where(group >= 0, cohort.section, -1)
    library, totals, seen = libraries_and_totals(cohort.counts, cohort.is_gene, group, n_types * n_units, section)
    totals, n_sections = totals.reshape(n_types, n_units, -1), len(seen)
    gene_totals = abs(totals).sum(1)

    def by_type_and_unit(values: Array) -> Array:
        return cross_table(cohort.cell_type, cohort.unit, values, (n_types, n_units))

    def by_section(codes: Array, values: Array, n_codes: int) -> Array:
        return cross_table(section, codes, values, (n_sections, n_codes))

    in_section = measured_genes(seen, by_section(cohort.cell_type, library, n_types), gene_totals)
    measured = by_section(cohort.unit, section >= 0, n_units).T @ ~in_section == 0
    depth_genes = cohort.is_gene & in_section.all(0)
    given_depth = _given_depth(cohort, settings, library, int((gene_totals.any(0) & depth_genes).sum()))
    if given_depth is None:
        has_depth = (library if in_section.all() else libraries(cohort.counts, depth_genes)) != 0
    else:
        has_depth = given_depth > 0

    usable = (cohort.stratum >= 0) & has_depth
    type_cells = by_type_and_unit(usable).astype(int)
    fitted, exclusions = _fitted_units(cohort, settings, type_cells)
    if n_empty := int(((cohort.stratum >= 0) & ~has_depth).sum()):
        exclusions.append(Exclusion("cells", "no counts", n_cells=n_empty))
    exclusions += _unmeasured(cohort, in_section)

    index_type = np.where(usable & fitted.ravel()[group], cohort.cell_type, -1)
    unmeasured_cells = by_section(index_type, usable, n_types).T @ ~in_section
    n_cells = (by_type_and_unit(has_depth) * fitted).sum(1, keepdims=True) - unmeasured_cells
    mean_count = abs(np.einsum("ku,kug->kg", fitted, totals) / n_cells.clip(1))
    depth, index_totals, n_detected = depths_and_detection(cohort.counts, index_type, depth_genes / (mean_count + 1))
    depth = (np.where(index_type >= 0, depth, library) if given_depth is None else given_depth) * usable

    are_markers = settings.measure == "intensity" and cohort.is_gene.sum() <= MAX_MARKERS
    totals_given = cohort.size is not None and settings.measure == "counts"

    def plan_index(rows: Array) -> IndexPlan:
        if are_markers and given_depth is None:
            _steady_depth(cohort, rows, depth, np.flatnonzero(depth_genes), settings.sigmas)
        cells = IndexCells.of(cohort, rows, depth, settings.sigmas)
        k = cells.cell_type
        with_count, n_measured = n_detected[k] * cohort.is_gene, (len(rows) - unmeasured_cells[k]).clip(1)
        is_asked = settings.index is None or cohort.types[k] in settings.index
        genes = _choose_genes(cohort, settings, with_count, n_measured)
        return IndexPlan(cells, mean_count[k].clip(1e-6), index_totals[k], with_count / n_measured, *genes, is_asked)

    plans = []
    for plan in largest_first(plan_index, [rows for rows in members(index_type) if len(rows)], n_jobs):
        if reason := _why_unfit(plan, given_depth is None):
            name = cohort.types[plan.cells.cell_type]
            exclusions.append(Exclusion("index type", reason, name, name, len(plan.cells.rows)))
        else:
            plans.append(plan)
    if not any(plan.is_asked for plan in plans):
        reasons = "; ".join(f"{left.name}: {left.reason}" for left in exclusions if left.kind == "index type")
        raise ValueError(f"No index type can be fitted ({reasons}). Use coarser types, or lower the thresholds.")
    size = (
        np.fmax(cohort.size, library)
        if cohort.size is not None and totals_given and not cohort.is_normalised
        else library
    )
    centring = FADE_PICKED_GENES if totals_given and given_depth is not None else FADE_GENES
    return Plan(
        index=plans,
        depth=depth,
        type_cells=type_cells,
        gene_totals=gene_totals,
        type_totals=by_type_and_unit(size).sum(1),
        measured=measured,
        centring=NO_CENTRING if are_markers else centring,
        leakage=Leakage(
            np.zeros((2, n_types)), np.ones(n_types), np.ones(n_units), np.zeros((n_types, n_types)), False
        ),
        library=library,
        exclusions=exclusions,
    )


def drawn_by_name(names: list[str], genes: Array) -> Array:
    """The genes in the order of a checksum of their names, which favours none and ignores their own order."""
    return genes[np.argsort([crc32(names[gene].encode()) for gene in genes])]


def pilot_of(names: list[str], genes: Array) -> Array:
    return np.sort(drawn_by_name(names, genes)[:PILOT_GENES])


def _why_unfit(index: IndexPlan, depth_is_own: bool) -> str | None:
    if len(index.reported) == 0:
        return "no gene asked for is detected in enough cells"
    in_depth, n_genes = index.mean_count / (index.mean_count + 1), len(index.background)
    if depth_is_own and n_genes < MIN_GENES and in_depth[index.background].sum() >= in_depth.sum() / 4:
        return f"it expresses {n_genes} genes, and it takes {MIN_GENES} to set its depth"
    return None


def _given_depth(cohort: Cohort, settings: Settings, library: Array, n_genes: int) -> Array | None:
    """Each cell's depth, where the table's own genes cannot set it. Normalised values can do without one."""
    if settings.measure == "intensity" and cohort.size is not None:
        return np.nan_to_num(cohort.size)
    if cohort.is_normalised and (cohort.size is not None or n_genes < MIN_GENES):
        return np.ones(len(library)) if cohort.size is None else np.nan_to_num(cohort.size)
    depth = None if cohort.size is None else counts_outside(cohort.size, library, n_genes, settings.size_key)
    if depth is None:
        check_enough_genes(n_genes, settings.measure)
    return depth


def _steady_depth(cohort: Cohort, rows: Array, depth: Array, markers: Array, sigmas: list[float]) -> None:
    """Set the depth of one index type's cells, in place."""
    cells = IndexCells.of(cohort, rows, depth, [sigmas[middle(sigmas)]])
    niches = np.delete(cells.niches[0].columns, of_kind(cohort.niches, "ligand"), 1)
    values = cohort.counts.read(cells.rows, markers)
    depth[cells.rows] = steady_depth(values, cells.unit, cohort.study.patient[cells.units], niches)


def _unmeasured(cohort: Cohort, measured: Array) -> Iterator[Exclusion]:
    for gene in np.flatnonzero(~measured.all(0)):
        names = dict.fromkeys(cohort.section_names[np.flatnonzero(~measured[:, gene])])
        yield Exclusion("gene", f"not measured in {listed(names)}", cohort.genes[gene])


def _fitted_units(cohort: Cohort, settings: Settings, type_cells: Array) -> tuple[Array, list[Exclusion]]:
    """Which units are fitted in each type (types, units)."""
    fitted, exclusions = type_cells >= settings.min_cells, []
    is_repeated = cohort.study.units["sample"].duplicated().any()
    senders = {name for niche in cohort.niches if niche.kind == "ligand" for name in niche.types}
    for k, name in enumerate(cohort.types):
        n_patients, n_cells = len(set(cohort.study.patient[fitted[k]])), int(type_cells[k].sum())
        if settings.index is not None and name not in {*settings.index, *senders}:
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
                arm = f" ({condition})" if condition and is_repeated else ""
                reason = f"fewer than {settings.min_cells} cells of the type{arm}"
                exclusions.append(Exclusion("patient", reason, sample, name, int(type_cells[k, unit])))
    return fitted, exclusions


def _choose_genes(cohort: Cohort, settings: Settings, detected: Array, n_cells: Array) -> tuple[Array, Array, Array]:
    """The reported genes, the background and the pilot."""
    enough = np.clip(DETECTED_SHARE * n_cells, 1, settings.min_detected)
    eligible = np.flatnonzero(detected >= enough)
    pilot = pilot_of(cohort.genes, eligible)
    if settings.genes is None:
        return eligible, eligible, pilot
    is_named = np.isin(cohort.genes, settings.genes)
    named = np.flatnonzero(is_named & (detected >= enough.clip(max=MIN_DETECTED_IF_NAMED)))
    return named, pilot, pilot if len(pilot) else named
