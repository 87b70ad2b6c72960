"""Put the blocks together into the record of a fit."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from operator import itemgetter

import numpy as np
import pandas as pd
import torch

from spide_scverse._arrays import Array, each_field, join, membership
from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._fit.context import Shared
from spide_scverse._fit.flat import IndexResponses, overall_responses
from spide_scverse._fit.pseudobulk import Totals, pseudobulk
from spide_scverse._fit.spot_types import TypeFit, types_in_spots
from spide_scverse._fit.stream import Stream
from spide_scverse._model import Cohort, Estimates, Fit, GeneFits, IndexFits, Slopes, Study, names_of
from spide_scverse._run.threads import torch_threads
from spide_scverse._stats.packed_errors import pack_errors
from spide_scverse._stats.regressions import condition_regression


@dataclass(frozen=True)
class BlockResult:
    totals: Totals
    slopes: Slopes
    intercepts: Estimates  # (genes, contrasts - 1, 1 or 0): the flat responses, where the method estimates its own
    shared: Shared
    levels: Array | None = None  # of spots, as in `PatientEvidence`


def assemble(stream: Stream, results: list[list[BlockResult]]) -> Fit:
    """The record, from the blocks of each index type. Nothing is centred yet but the flat responses."""
    cohort, plan, settings = stream.cohort, stream.plan, stream.settings
    with torch_threads(stream.resources.n_jobs) as workers:
        each = workers.map(partial(_index_type, stream), range(len(results)), results)
        gene_fits, index_fits, flat = zip(*chain.from_iterable(each), strict=True)
    return Fit(
        method=settings.method,
        gene_names=cohort.genes,
        is_gene=cohort.is_gene,
        type_names=cohort.types,
        niches=cohort.niches,
        sigmas=np.array(settings.sigmas),
        niche_reported=np.isin(names_of(cohort.niches), settings.niche or names_of(cohort.niches)),
        units=cohort.study.units,
        contrasts=_contrasts(cohort.study),
        arms=_arms(cohort.study),
        type_cells=plan.type_cells,
        gene_totals=plan.gene_totals,
        type_totals=plan.type_totals,
        measured=plan.measured,
        genes=join(gene_fits),
        index=join(index_fits, np.stack),
        celltype=join([one.responses for one in flat]),
        celltype_errors=np.concatenate([pack_errors(torch.from_numpy(one.errors), stream.error_bytes) for one in flat]),
        overall=overall_responses(
            list(compress(flat, (genes.reported.any() for genes in gene_fits))), len(cohort.genes)
        ),
        centring=plan.centring,
        centre=np.empty(0),
        leakage=plan.leakage,
        adjust=settings.adjust,
        has_spots=cohort.weights is not None,
        units_of_genes=cohort.units_of_genes,
    )


@torch.inference_mode()
def _index_type(stream: Stream, number: int, blocks: list[BlockResult]) -> list[TypeFit]:
    """One, or one for each type in the spots."""
    plan, index, context = stream.plan, stream.plan.index[number], stream.contexts[number]
    totals = join([block.totals for block in blocks])
    genes, in_order = index.fitted, itemgetter(np.argsort(totals.genes))
    totals = each_field(totals, in_order)
    gene_fits = GeneFits(
        **vars(each_field(join([block.slopes for block in blocks]), in_order)),
        index=np.full(len(genes), number, np.int32),
        gene=genes.astype(np.int32),
        reported=np.isin(genes, index.reported) & index.is_asked,
        background=np.isin(genes, index.background),
        mean_count=index.mean_count[genes].astype(np.float32),
        total=index.totals[genes],
        detected=index.detected[genes].astype(np.float32),
        leaked_share=totals.leaked_share.astype(np.float32),
    )
    index_fit = _index_fit(stream.cohort, index.cells, blocks[0].shared, totals)
    if context.weights is not None:
        levels = in_order(np.concatenate([block.levels for block in blocks]))
        return list(types_in_spots(stream, gene_fits, index_fit, levels))
    expression, variance = pseudobulk(context, totals, index.pilot)
    flat, intercepts = IndexResponses.of(context, genes, expression), join([block.intercepts for block in blocks])
    if intercepts.estimate.shape[-1]:
        found = each_field(intercepts, lambda values: in_order(values)[..., 0])
        flat = replace(flat, responses=replace(found, correction=flat.responses.correction))
    else:
        index_fit.variances[:, 0] = variance
    return [(gene_fits, index_fit, flat.finished(gene_fits, plan.centring, stream.settings.rules.min_df))]


def _contrasts(study: Study) -> pd.DataFrame:
    rows = [("condition", c.name, c.scale, c.paired, bool(c.reference.any())) for c in study.contrasts]
    columns = ["test", "contrast", "scale", "paired", "has_arms"]
    table = pd.DataFrame([("pooled", "pooled", 1.0, False, False), *rows], columns=columns)
    return table.astype({"test": "category", "contrast": "category"})


def _arms(study: Study) -> Array:
    nobody = np.zeros(len(study.units), bool)
    return np.array([(nobody, nobody), *((c.reference, c.other) for c in study.contrasts)])


def _index_fit(cohort: Cohort, cells: IndexCells, shared: Shared, totals: Totals) -> IndexFits:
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
    shift = [[condition_regression(study, c, cells.units, n.mean)[1] for n in cells.niches] for c in study.contrasts]
    return IndexFits(
        cell_type=np.array(cells.cell_type),
        n_cells=in_study(np.bincount(cells.unit)),
        leaked_share=in_study(totals.leaked.sum(0) / totals.counts.sum(0).clip(1e-9)),
        niche_sd=sd,
        niche_range=np.stack([np.ptp(np.quantile(niches.columns, (0.1, 0.9), 0), 0) for niches in cells.niches]),
        niche_kurtosis=np.stack([np.square(niches.columns**2).mean(0, float) for niches in cells.niches]),
        variances=np.array(shared.variances),
        niche_shift=np.array([np.zeros_like(sd), *shift]) / np.where(sd > 0, sd, np.inf),
        n_samples=patients(reference | other | ~other.any(1, keepdims=True)),
        n_reference=patients(reference),
        n_other=patients(other),
    )
