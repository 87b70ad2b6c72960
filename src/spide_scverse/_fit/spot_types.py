"""Share the fit of the spots out between the cell types."""

from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np
import torch

from spide_scverse._arrays import Array, each_field
from spide_scverse._fit.flat import IndexResponses
from spide_scverse._fit.parts import is_testable, parts_of
from spide_scverse._fit.stream import Stream
from spide_scverse._model import Estimates, GeneFits, IndexFits
from spide_scverse._stats.components import slope_variance
from spide_scverse._stats.least_squares import weigh
from spide_scverse._stats.regressions import pooled_regression, unit_design

type TypeFit = tuple[GeneFits, IndexFits, IndexResponses]


def types_in_spots(stream: Stream, genes: GeneFits, index: IndexFits, levels: Array) -> Iterator[TypeFit]:
    """A type that was not asked for keeps its rows, since its effects can spill onto the others."""
    plan, settings, context, totals = (
        stream.plan,
        stream.settings,
        stream.contexts[0],
        stream.plan.gene_totals[:, genes.gene],
    )
    testable, parts = is_testable(totals), parts_of(totals)
    design = unit_design(pooled_regression(context.study, context.cells.units))
    for number, k in enumerate(np.flatnonzero(testable.any(1)).tolist()):
        rows = np.flatnonzero(testable[k])
        own = _one_part(each_field(genes, lambda values: values[rows]), parts[k, rows], context.n_parts)  # noqa: B023
        own = replace(
            own,
            index=np.full(len(rows), number, np.int32),
            reported=own.reported & (stream.cohort.types[k] in (settings.index or stream.cohort.types)),
            mean_count=(own.mean_count * totals[k, rows] / totals[:, rows].sum(0)).astype(np.float32),
        )
        precision, weighted = torch.from_numpy(levels[rows, ..., parts[k, rows]]).nan_to_num(0)[..., None].unbind(1)
        pilot = torch.from_numpy(np.flatnonzero(np.isin(own.gene, plan.index[0].pilot)))
        variance = slope_variance(precision[..., None], weighted, design, pilot)
        flat = IndexResponses.of(context, own.gene, weigh(precision[..., None], weighted, variance))
        variances = np.column_stack([np.full(len(index.variances), variance.item()), index.variances[:, 1:]])
        yield (
            own,
            replace(index, cell_type=np.array(k), n_cells=plan.type_cells[k], variances=variances),
            replace(flat, n_cells=int(plan.type_cells[k].sum())).finished(own, plan.centring, settings.rules.min_df),
        )


def _one_part(genes: GeneFits, part: Array, n_parts: int) -> GeneFits:
    """Of the columns for each niche in each part."""
    row, n_niches = np.arange(len(part)), genes.estimate.shape[3] // n_parts

    def chosen(values: Array) -> Array:
        return values.reshape(*values.shape[:3], n_niches, n_parts, *values.shape[4:])[row, :, :, :, part]

    names = *(field.name for field in fields(Estimates)), "reference_slope", "errors"
    return replace(genes, **{name: chosen(getattr(genes, name)) for name in names})
