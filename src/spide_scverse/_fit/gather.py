"""Put the blocks together into the record of a fit."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, join, membership, middle
from spide_scverse._fit.blocks import Estimates
from spide_scverse._fit.cohort import Cohort, Method, Settings
from spide_scverse._fit.context import Shared
from spide_scverse._fit.flat import IndexResponses, celltype_responses, overall_responses
from spide_scverse._fit.index_cells import IndexCells
from spide_scverse._fit.levels import Levels
from spide_scverse._fit.plan import IndexPlan, Plan
from spide_scverse._fit.record import Fit, GeneFits, IndexFits
from spide_scverse._stats.study import Study, condition_regression


@dataclass(frozen=True)
class IndexResult:
    """What follows from the pilot of an index type, and each block's genes and estimates."""

    shared: Shared
    fit: IndexFits
    flat: IndexResponses
    genes: list[Array]
    estimates: list[Estimates]

    @classmethod
    def of(
        cls,
        cohort: Cohort,
        index: IndexPlan,
        method: Method,
        shared: Shared,
        levels: Levels,
        genes: Array,
        estimates: Estimates,
    ) -> Self:
        """With the levels of all the fitted genes, and the first block."""
        fit = _index_fit(cohort, index.cells, shared)
        if method != "mixed":
            fit.variances[:, 0] = levels.variance
        flat = IndexResponses.of(cohort.study, index.cells, index.fitted, levels)
        return cls(shared, fit, flat, [genes], [estimates])


def assemble(cohort: Cohort, plan: Plan, settings: Settings, results: list[IndexResult]) -> Fit:
    """The record, with nothing centred but the flat responses."""
    gene_fits, flat = zip(*map(partial(_index_type, plan, settings), range(len(results)), results), strict=True)
    return Fit(
        method=settings.method,
        gene_names=cohort.genes,
        is_gene=cohort.is_gene,
        type_names=cohort.types,
        niche_names=cohort.niches,
        sigmas=np.array(settings.sigmas),
        niche_reported=np.isin(cohort.niches, settings.niche or cohort.niches),
        units=cohort.study.units,
        contrasts=_contrasts(cohort.study),
        arms=_arms(cohort.study),
        type_cells=plan.type_cells,
        gene_totals=abs(plan.totals).sum(1),
        type_totals=plan.type_totals,
        measured=plan.measured,
        niche_of_type=cohort.niche_of_type,
        genes=join(gene_fits),
        index=join([result.fit for result in results], np.stack),
        celltype=celltype_responses(flat),
        overall=overall_responses(flat, len(cohort.genes)),
        centring=plan.centring,
        centre=np.empty(0),
        reference_centre=np.empty(0),
        marker_trend=np.empty(0),
        leakage=settings.leakage and not cohort.is_normalised,
    )


def _index_type(plan: Plan, settings: Settings, number: int, result: IndexResult) -> tuple[GeneFits, IndexResponses]:
    index, order = plan.index[number], np.argsort(np.concatenate(result.genes))
    estimates = {name: values[order] for name, values in vars(join(result.estimates)).items()}
    mixed = estimates.pop("flat")[:, 1:, middle(settings.sigmas)]
    flat = result.flat.finished(index.background, plan.centring, settings.method, mixed)
    return _gene_fits(number, index, index.fitted, estimates), flat


def _contrasts(study: Study) -> pd.DataFrame:
    rows = [("condition", c.name, c.scale, c.paired, bool(c.reference.any())) for c in study.contrasts]
    columns = ["test", "contrast", "scale", "paired", "has_arms"]
    table = pd.DataFrame([("pooled", "pooled", 1.0, False, False), *rows], columns=columns)
    return table.astype({"test": "category", "contrast": "category"})


def _arms(study: Study) -> Array:
    nobody = np.zeros(len(study.units), bool)
    return np.array([(nobody, nobody), *((c.reference, c.other) for c in study.contrasts)])


def _gene_fits(number: int, index: IndexPlan, genes: Array, estimates: dict[str, Array]) -> GeneFits:
    return GeneFits(
        index=np.full(len(genes), number, np.int32),
        gene=genes.astype(np.int32),
        reported=np.isin(genes, index.reported),
        background=np.isin(genes, index.background),
        mean_count=index.mean_count[genes].astype(np.float32),
        detected=index.detected[genes].astype(np.float32),
        **estimates,
    )


def _index_fit(cohort: Cohort, cells: IndexCells, shared: Shared) -> IndexFits:
    study, bandwidths = cohort.study, range(len(cells.niches))
    varies = np.stack([cells.niche_varies(bandwidth) for bandwidth in bandwidths], 1)
    reference, other = _arms(study).swapaxes(0, 1)

    def patients(arms: Array) -> Array:
        of_unit = membership(study.patient[cells.units])
        counts = [(of_unit @ (varies.reshape(len(varies), -1) * arm[cells.units, None]) > 0).sum(0) for arm in arms]
        return np.reshape(counts, (len(arms), *varies.shape[1:])).astype(np.int32)

    def in_study(values: Array) -> Array:
        return np.bincount(cells.units, values, len(study.units)).astype(values.dtype)

    sd = np.stack([niches.sd for niches in cells.niches])
    shift = [[condition_regression(study, c, cells.units, n.level)[1] for n in cells.niches] for c in study.contrasts]
    return IndexFits(
        cell_type=np.array(cells.cell_type),
        own_niche=cohort.niche_of_type[cells.cell_type],
        n_cells=in_study(np.bincount(cells.unit)),
        leak_rate=in_study(shared.leak_rate),
        mean_reach=cells.reach.mean(0),
        reach_slopes=np.stack([cells.reach_slopes(bandwidth) for bandwidth in bandwidths]),
        niche_sd=sd,
        niche_range=np.stack([np.ptp(np.quantile(niches.columns, (0.1, 0.9), 0), 0) for niches in cells.niches]),
        niche_kurtosis=np.stack([np.square(niches.columns**2).mean(0, float) for niches in cells.niches]),
        variances=np.array(shared.variances),
        niche_shift=np.array([np.zeros_like(sd), *shift]) / np.where(sd > 0, sd, np.inf),
        n_samples=patients(reference | other | ~other.any(1, keepdims=True)),
        n_reference=patients(reference),
        n_other=patients(other),
    )
